"""The line of the model's code from which an operation was called."""

import linecache
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

TORCH = f"{Path(torch.__file__).parent}{os.sep}"
OURS = f"{Path(__file__).parents[1]}{os.sep}"
FUNCTION = os.path.join(TORCH, "autograd", "function.py")
IN_A_TRACEBACK = re.compile(r'File "(.+)", line (\d+), in (\S+)')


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


def line_at(file: str, number: int, function: str) -> Line:
    return Line(file, number, linecache.getline(file, number).strip(), function)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the model's run, innermost first, up to the tool that started it."""
    while frame and is_internal(frame):
        if frame.f_code.co_name in ("_forward", "_backward") and _is_ours(frame):
            return
        frame = frame.f_back
    while frame and not _is_ours(frame):
        if not frame.f_code.co_filename.startswith(TORCH):
            yield frame
        frame = frame.f_back


def calling_line(frame: FrameType | None) -> Line | None:
    """The innermost line that is neither PyTorch's nor this tool's."""
    for one in frames_from(frame):
        return line_at(one.f_code.co_filename, one.f_lineno, one.f_code.co_name)
    return None


def line_in(traceback: str | None) -> Line | None:
    """The same, from the text that the compiler or autograd keeps with a node of its graph."""
    for file, number, function in reversed(IN_A_TRACEBACK.findall(traceback or "")):
        if file.startswith(OURS):
            break
        if not file.startswith(TORCH):
            return line_at(file, int(number), function)
    return None


def in_function(frame: FrameType | None) -> bool:
    """Whether this runs in a custom autograd Function."""
    while frame and not frame.f_code.co_filename.startswith(FUNCTION):
        frame = frame.f_back
    return frame is not None


def is_internal(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((OURS, TORCH))


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OURS)
