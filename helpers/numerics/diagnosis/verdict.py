"""What `diagnose` returns."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from helpers.numerics.diagnosis.finding import MEANINGS, Finding
from helpers.numerics.report import Check


@dataclass(frozen=True, repr=False)
class Diagnosis(Check):
    """The result of `diagnose`.

    Attributes:
        evidence: A `Finding` for each name in `findings`.
        reasons: Why each experiment in `skipped` could not run, or could not decide.
        covered: What was looked for, and on what.
        notes: What else the verdict rests on, such as a precision that was inferred.
    """

    evidence: Mapping[str, Finding]
    reasons: Mapping[str, str]
    covered: str = ""
    notes: tuple[str, ...] = ()

    @property
    def findings(self) -> frozenset[str]:
        """The names of what was found."""
        return frozenset(self.evidence)

    @property
    def skipped(self) -> frozenset[str]:
        """The names of what could not be looked for."""
        return frozenset(self.reasons)

    @property
    def ok(self) -> bool:
        """Nothing was found but `rounding`."""
        return self.findings <= {"rounding"}

    def assert_ok(self, *, require: Collection[str] = ()) -> None:
        """Raise an AssertionError, whose message is the whole report, unless `ok`.

        Args:
            require: Findings that must have been looked for. Without this, a test can pass
                because its experiment was skipped.
        """
        __tracebackhide__ = True  # pytest then points at the caller's line
        required = {require} if isinstance(require, str) else set(require)
        if unknown := sorted(required - MEANINGS.keys()):
            raise ValueError(f"no finding is called {unknown[0]!r}; choose from {list(MEANINGS)}")
        super().assert_ok()
        if missed := sorted(required & self.skipped):
            raise AssertionError(f"could not look for {', '.join(missed)}\n{self}")

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"{'ok' if self.ok else 'NOT OK'}: {', '.join(self.evidence) or 'no findings'}"]
        lines += map(str, self.evidence.values())
        for reason in dict.fromkeys(self.reasons.values()):
            names = [name for name in self.reasons if self.reasons[name] == reason]
            lines.append(f"skipped {', '.join(names)}: {reason}")
        lines += [f"note: {note}" for note in self.notes]
        return "\n".join([*lines, f"covered: {self.covered}"] if self.covered else lines)
