"""What the toolkit's results have in common."""

from collections.abc import Iterable
from typing import Any


class Report:
    """A result whose `str` is also what a prompt or a notebook cell shows."""

    def __repr__(self) -> str:
        return str(self)


class Check(Report):
    """A result that passes or fails."""

    @property
    def ok(self) -> bool:
        raise NotImplementedError

    def assert_ok(self) -> None:
        """Raise an AssertionError, whose message is the whole report, unless `ok`."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if not self.ok:
            raise AssertionError(str(self))


def some_of(items: Iterable[Any], most: int = 4) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
