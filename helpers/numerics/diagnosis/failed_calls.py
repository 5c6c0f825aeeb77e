"""A call of `run` that raised, and what is needed to tell a crash from a refusal."""

import dis
import sys
from collections.abc import Sequence, Sized
from types import TracebackType
from typing import NamedTuple

import torch

from helpers.runtime.text import in_short

# A ValueError from one of these means that `run` has called it wrongly.
MISUSED = {"numpy", "helpers.numerics", *sys.stdlib_module_names}


class CannotRun(Exception):
    """An experiment does not apply, or a call that it needs failed. The message says why."""


class CallFailed(CannotRun):
    """`run` raised an exception on a batch that `diagnose` made.

    Attributes:
        batch: The requests of that call.
        refused: Whether `run` rejected them on purpose, or ran out of a resource.
        line: The file and line at which it raised.
    """

    def __init__(self, batch: list[torch.Tensor], error: Exception) -> None:
        super().__init__(f"run raised {in_short(error)}")
        self.batch, self.refused = batch, is_refusal(error)
        last = _innermost(error)
        self.line = f"{last.tb_frame.f_code.co_filename}:{last.tb_lineno}"


class Size(NamedTuple):
    """The three sizes of a batch on which a correct function may have an upper limit."""

    requests: int
    longest: int
    tokens: int

    @classmethod
    def of(cls, batch: Sequence[Sized]) -> "Size":
        lengths = [len(request) for request in batch]
        return cls(len(lengths), max(lengths), sum(lengths))

    def fits_in(self, other: "Size") -> bool:
        return all(ours <= theirs for ours, theirs in zip(self, other, strict=True))


def is_refusal(error: Exception) -> bool:
    """Return whether a caught error says that the call is unsupported, or too costly."""
    if isinstance(error, NotImplementedError | MemoryError | torch.OutOfMemoryError):
        return True
    if type(error).__name__ == "FailOnRecompileLimitHit":  # importing Dynamo takes seconds
        return True
    if not isinstance(error, ValueError):
        return False
    # Python raises ValueError too, as in a failed unpacking, so look for a `raise` statement.
    last = _innermost(error)
    module = last.tb_frame.f_globals.get("__name__", "")
    if any(f"{module}.".startswith(f"{package}.") for package in MISUSED):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _innermost(error: Exception) -> TracebackType:
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    return last
