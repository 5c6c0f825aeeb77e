"""What `check_model` returns."""

import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from helpers.checks.models.catalogue import NAMES, PATHS, TRY_NEXT
from helpers.numerics.report import CheckReport, Printable

LONGEST_SCRIPT = 70  # lines; a longer one is left out of the printed report


@dataclass(frozen=True, repr=False)
class Disagreement(Printable):
    """A path that the model gets wrong or crashes on, in its smallest case.

    Attributes:
        name: The path's name.
        experiment: What was done, in words.
        length: How many tokens the sequence has.
        token: The first of them, counted from 0, whose logits are wrong.
        module: Where that token's values first go wrong.
        error: The relative error of the worst token. It is infinite for NaN and for a crash.
        seen: The error and its limit, in words.
        script: Code that fails for as long as the bug is there.
    """

    name: str
    experiment: str
    length: int
    token: int
    module: str
    error: float
    seen: str
    script: str

    @property
    def advice(self) -> str:
        """What to try next."""
        return TRY_NEXT[self.name]

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.experiment}\n"
            f"  first bad token: {self.token}, of {self.length}\n"
            f"  first bad module: {self.module}\n"
            f"  there: {self.seen}\n"
            f"  try next: {self.advice}"
        )


@dataclass(frozen=True, repr=False)
class ModelCheck(CheckReport):
    """A `CheckReport` whose `evidence` has a `Disagreement` for each path in `findings`.

    Attributes:
        passed: The paths that were compared, and agreed.
        untried: The paths that were not asked for, and what else the verdict says nothing of.
    """

    evidence: Mapping[str, Disagreement]
    passed: tuple[str, ...] = ()
    untried: tuple[str, ...] = ()
    names = NAMES

    @property
    def safe(self) -> dict[str, str]:
        """For each finding that has one, a path that does the same job and passed in full."""
        right = set(self.passed) - self.skipped
        safe = {}
        for name in filter(PATHS.__contains__, self.evidence):
            if variants := [variant for variant in PATHS[name].variants if variant in right]:
                safe[name] = variants[0]
        return safe

    @property
    def script(self) -> str | None:
        """The script of the first finding."""
        return next((found.script for found in self.evidence.values()), None)

    def __str__(self) -> str:
        untried = [f"not tried: {'; '.join(self.untried)}"] if self.untried else []
        return "\n".join([super().__str__(), *untried])

    def _not_looked_for(self) -> frozenset[str]:
        return self.skipped | (frozenset(NAMES) - set(self.passed))

    def _evidence_lines(self) -> Iterable[str]:
        for name, found in self.evidence.items():
            yield str(found)
            if variant := self.safe.get(name):
                yield f"  safe here: {variant} ({PATHS[variant].does})"
        for name, found in list(self.evidence.items())[:1]:
            if found.script.count("\n") > LONGEST_SCRIPT:
                yield f"a long script that shows {name} is in .script; --script FILE saves it"
            else:
                yield f"this script shows {name}:\n\n{textwrap.indent(found.script, '    ')}"
