"""Place the work of code that is no PyTorch operator: a Triton kernel, an extension or NumPy."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from helpers.numerics.divergence.dataflow import Dataflow, Value, Visit, current_site, is_unchanged
from helpers.numerics.divergence.source_line import Line, calling_line, frames_from, is_internal

TRITON = "Triton kernel"


@contextmanager
def triton_launches(flow: Dataflow) -> Iterator[None]:
    """Record each `kernel[grid](...)` as one operation, whose results are what it changes."""
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        yield
        return
    with_grid = jit.KernelInterface.__getitem__

    def watched(kernel: Any, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(getattr(kernel, "arg_names", ()), args, strict=False)) | kwargs
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            step, before = Value(torch.empty(0), 0, is_opaque=True), []
            if flow.is_recording():
                with flow.aside():
                    before = [flow.value_of(x) for x in tensors]
                    step.operation, step.site = f"{TRITON} {_name_of(kernel)}", current_site()
                    step.inputs = [value for value in before if not value.is_blank]
                    step.constants = {k: x for k, x in given.items() if isinstance(x, int | float)}
            with _disable_current_modes():  # the interpreter and the autotuner call operators
                result = with_grid(kernel, grid)(*args, **kwargs)
            with flow.aside():
                pairs = zip(tensors, before, strict=False)
                changed = [x for x, old in pairs if not is_unchanged(old.values, x)]
                flow.record(step, changed, changed)
            return result

        return launch

    with patch.object(jit.KernelInterface, "__getitem__", watched):
        yield


def find_writer(value: Value, run_again: Callable[[Visit], Any]) -> None:
    """Give a value that unseen code wrote the line that was running at the time."""
    if value.overwrites is not None:
        tripwire = Tripwire()
        try:
            run_again((value.overwrites, tripwire.watch))
        finally:
            tripwire.stop()
        value.site = value.site._replace(line=tripwire.line)


class Tripwire:
    """Checks one tensor after every line of Python, to find the line during which it changes."""

    def __init__(self) -> None:
        self.line: Line | None = None
        self._before, self._frames = sys.gettrace(), list[tuple[FrameType, Any]]()
        self._watched: tuple[Tensor, Tensor] | None = None

    def watch(self, values: Tensor) -> None:
        self._watched = values.detach().clone(), values
        self._running = calling_line(sys._getframe())
        self._frames = [(frame, frame.f_trace) for frame in frames_from(sys._getframe())]
        for frame, _ in self._frames:
            frame.f_trace = self._step
        sys.settrace(self._step)

    def stop(self) -> None:
        if self._watched:
            sys.settrace(self._before)
            for frame, tracer in self._frames:
                frame.f_trace = tracer
        self._watched, self._frames = None, []

    def _step(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._watched is None or is_internal(frame) or _is_under_the_recorder(frame):
            return None
        with _disable_current_modes():
            unchanged = is_unchanged(*self._watched)
        if not unchanged:
            self.line = self._running
            self.stop()
            return None
        self._running = calling_line(frame.f_back if event == "return" else frame)
        return self._step


def _is_under_the_recorder(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name not in ("__torch_dispatch__", "_enter", "_leave"):
        frame = frame.f_back
    return frame is not None


def _name_of(kernel: Any) -> str:
    while hasattr(kernel, "fn"):  # past the autotuner and heuristics
        kernel = kernel.fn
    return str(kernel.__name__)
