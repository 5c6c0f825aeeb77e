"""What the toolkit's results have in common."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar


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

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, repr=False)
class Verdict(Check):
    """A check that is made of named experiments.

    Attributes:
        evidence: What was seen, for each name in `findings`.
        reasons: Why each experiment in `skipped` could not run, or could not decide.
        covered: What was looked for, and on what.
        notes: What else the verdict rests on, such as a precision that was inferred.
    """

    evidence: Mapping[str, Any]
    reasons: Mapping[str, str]
    covered: str = ""
    notes: tuple[str, ...] = ()
    names: ClassVar[Collection[str]] = ()

    @property
    def findings(self) -> frozenset[str]:
        """The names of what was found."""
        return frozenset(self.evidence)

    @property
    def skipped(self) -> frozenset[str]:
        """The names of what could not be looked for, in whole or in part."""
        return frozenset(self.reasons)

    @property
    def ok(self) -> bool:
        """Nothing was found but `rounding`."""
        return self.findings <= {"rounding"}

    def assert_ok(self, *, require: Collection[str] = ()) -> None:
        """Raise an AssertionError, whose message is the whole report, unless `ok`.

        Args:
            require: Findings that must have been looked for in full. Without this, a test can
                pass because an experiment was skipped.
        """
        __tracebackhide__ = True  # pytest then points at the caller's line
        required = {require} if isinstance(require, str) else set(require)
        if unknown := sorted(required - set(self.names)):
            raise ValueError(f"no finding is called {unknown[0]!r}; choose from {list(self.names)}")
        super().assert_ok()
        if missed := sorted(required & self._not_looked_for()):
            raise AssertionError(f"could not look for {', '.join(missed)}\n{self}")

    def __str__(self) -> str:
        lines = [f"{'ok' if self.ok else 'NOT OK'}: {', '.join(self.evidence) or 'no findings'}"]
        lines += self._evidence_lines()
        for reason in dict.fromkeys(self.reasons.values()):
            names = [name for name in self.reasons if self.reasons[name] == reason]
            lines.append(f"skipped {', '.join(names)}: {reason}")
        lines += [f"note: {note}" for note in self.notes]
        return "\n".join([*lines, f"covered: {self.covered}"] if self.covered else lines)

    def _not_looked_for(self) -> frozenset[str]:
        return self.skipped

    def _evidence_lines(self) -> Iterable[str]:
        return map(str, self.evidence.values())


def some_of(items: Iterable[Any], most: int = 4) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
