"""What one experiment found."""

from collections.abc import Iterable
from dataclasses import dataclass

from helpers.numerics.comparison import Comparison, compare
from helpers.numerics.report import Report
from helpers.numerics.subject import Batch

MEANINGS = {
    "nondeterministic": "the same call, after the same preceding call, gives other bits",
    "stale-state": "the result depends on an earlier call",
    "leak": "a neighbour's values change a request's output",
    "nan-spread": "a neighbour's NaN reaches a request's output",
    "future-leak": "later tokens change earlier outputs",
    "rounding": "alone and batched differ, by no more than the dtype explains",
    "layout": "alone and batched differ by more than the dtype explains",
    "inaccurate": "the output is further from the oracle than the dtype explains",
}


@dataclass(frozen=True, repr=False)
class Finding(Report):
    """One finding of `diagnose`, with its evidence.

    Attributes:
        name: One of the names in `MEANINGS`.
        experiment: What was done, in words.
        request: The first request whose output showed it.
        token: The first token of that output that showed it.
        difference: That output against what it should have been. None if even its shape changed.
    """

    name: str
    experiment: str
    request: int
    token: int
    difference: Comparison | None

    def __str__(self) -> str:
        numbers = str(self.difference or "the output's shape changed").replace("\n", "; ")
        return (
            f"{self.name}: {MEANINGS[self.name]}\n"
            f"  experiment: {self.experiment}\n"
            f"  first seen: request {self.request}, token {self.token}\n"
            f"  there: {numbers}"
        )


def first_change(
    name: str, experiment: str, actual: Batch, expected: Batch, among: Iterable[int] | None = None
) -> Finding | None:
    """A finding at the first of the watched outputs that is not exactly as expected."""
    for index in range(len(expected)) if among is None else among:
        if actual[index].shape != expected[index].shape:
            return Finding(name, experiment, index, 0, None)
        difference = compare(actual[index], expected[index])
        if difference.first_mismatch is not None:
            return Finding(name, experiment, index, difference.first_mismatch[0], difference)
    return None
