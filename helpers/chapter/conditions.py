"""What a claim's value must satisfy, as a test and in words."""

from collections.abc import Callable
from typing import Any, NamedTuple

from helpers.values import has_nan, plain, worded


class Condition(NamedTuple):
    """A test of a value, and the words that a page shows for it. NaN passes none of them."""

    words: str
    test: Callable[[Any], bool]


def equals(expected: Any) -> Condition:
    """The value is exactly `expected`."""
    return Condition(
        worded(plain(expected)), lambda value: value == plain(expected) and not has_nan(expected)
    )


def at_least(bound: float) -> Condition:
    """The value is `bound` or more."""
    return Condition(f"at least {worded(bound)}", lambda value: float(value) >= bound)


def at_most(bound: float) -> Condition:
    """The value is `bound` or less."""
    return Condition(f"at most {worded(bound)}", lambda value: float(value) <= bound)


def between(low: float, high: float) -> Condition:
    """The value lies from `low` to `high`, both included."""
    ends = (worded(low), worded(high)) if worded(low) != worded(high) else (low, high)
    return Condition(f"{ends[0]} to {ends[1]}", lambda value: low <= float(value) <= high)


def contains(part: str | int) -> Condition:
    """The value is a text or a list with `part` in it."""
    return Condition(f"to contain “{part}”", lambda value: part in value)
