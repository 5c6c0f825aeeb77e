"""Find the line of the model's source that called an operator."""

import linecache
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

TORCH_DIR = f"{Path(torch.__file__).parent}{os.sep}"
TOOL_DIR = f"{Path(__file__).parents[1]}{os.sep}"
AUTOGRAD_FUNCTION_FILE = os.path.join(TORCH_DIR, "autograd", "function.py")
ENTRY_POINT = "with_culprit"  # every watched run starts below this function of the tool
TRACEBACK_ENTRY = re.compile(r'File "(.+)", line (\d+), in (\S+)')


class Line(NamedTuple):
    """One line of source. `text` is empty where Python has not kept it, as for `exec`."""

    file: str
    number: int
    text: str
    function: str

    @property
    def place(self) -> str:
        """The file's name and the line's number, without the folders."""
        in_a_cell = "ipykernel_" in self.file or self.file.startswith("<ipython-input")
        return f"{'a notebook cell' if in_a_cell else Path(self.file).name}, line {self.number}"

    def __str__(self) -> str:
        return f"{self.place}, in {self.function}: {self.text or '(its source is not available)'}"


def model_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames of the model's own code, innermost first."""
    while frame:
        if not is_internal(frame):
            yield frame
        elif frame.f_code.co_name == ENTRY_POINT:
            return
        frame = frame.f_back


def calling_line(frame: FrameType | None) -> Line | None:
    """Return the innermost line of the model's own code."""
    for caller in model_frames(frame):
        return _line_at(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
    return None


def line_in_traceback(traceback: str | None) -> Line | None:
    """Return the model's innermost line in the traceback of an FX node or an autograd node."""
    for file, number, function in reversed(TRACEBACK_ENTRY.findall(traceback or "")):
        if file.startswith(TOOL_DIR):
            break
        if not file.startswith(TORCH_DIR):
            return _line_at(file, int(number), function)
    return None


def in_autograd_function(frame: FrameType | None) -> bool:
    """Return whether a frame runs inside a custom `torch.autograd.Function`."""
    while frame and not frame.f_code.co_filename.startswith(AUTOGRAD_FUNCTION_FILE):
        frame = frame.f_back
    return frame is not None


def is_internal(frame: FrameType) -> bool:
    """Return whether a frame is PyTorch's or this tool's."""
    return frame.f_code.co_filename.startswith((TOOL_DIR, TORCH_DIR))


def _line_at(file: str, number: int, function: str) -> Line:
    return Line(file, number, linecache.getline(file, number).strip(), function)
