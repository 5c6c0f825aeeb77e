"""What `check_decode` returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

from helpers.numerics.comparison import Comparison
from helpers.numerics.report import Printable, Report
from helpers.runtime.text import counted

PASSES = ("same", "rounding")


class Phase(NamedTuple):
    """One call of a decoder: its batch size, its prompt's length and its final length."""

    batch: int
    prompt: int
    total: int


@dataclass(frozen=True, repr=False)
class Outcome(Printable):
    """How one phase went.

    Attributes:
        phase: Its place in the schedule, from 0.
        sizes: Its batch size and lengths.
        verdict: "same", "rounding", "wrong", "error" if the graphed decoder raised, "non-finite"
            if the eager one gave NaN or infinity, or "undecided" if rounding explains any error.
        step: The first wrong step, or under "rounding" the first that differs. Step 0 is the
            prompt's.
        row: The first such row of the batch at that step.
        difference: All of the graphed outputs against all of the eager ones.
        detail: The exception, the mismatch of shapes, or where rounding stops explaining it.
        error: The exception itself.
        steps: How many steps were compared.
    """

    phase: int
    sizes: Phase
    verdict: str
    step: int | None = None
    row: int | None = None
    difference: Comparison | None = None
    detail: str = ""
    error: Exception | None = field(default=None, compare=False)
    steps: int = 0

    @property
    def rounding(self) -> bool:
        """There is a difference, and rounding explains all of it."""
        return self.verdict == "rounding"

    def __str__(self) -> str:
        batch, prompt, total = self.sizes
        text = f"phase {self.phase} (batch {batch}, {prompt} to {total} tokens): {self.verdict}"
        if self.difference is not None:
            text += f" from step {self.step}, row {self.row}; max_abs {self.difference.max_abs:.3g}"
        if self.verdict in PASSES and self.steps:
            text += f"; {counted(self.steps, 'step')} compared"
        return f"{text}; {self.detail}" if self.detail else text


@dataclass(frozen=True, repr=False)
class Parity(Report):
    """The result of `check_decode`: one `Outcome` for each phase."""

    phases: tuple[Outcome, ...]
    notes: tuple[str, ...] = ()

    @property
    def first(self) -> Outcome | None:
        """The first phase that fails, or else the first that differs. None if all are the same."""
        differing = [outcome for outcome in self.phases if outcome.verdict != "same"]
        return min(differing, key=lambda outcome: outcome.rounding, default=None)

    @property
    def findings(self) -> frozenset[str]:
        """The verdicts other than "same" and "undecided"."""
        return frozenset(outcome.verdict for outcome in self.phases) - {"same", "undecided"}

    @property
    def skipped(self) -> frozenset[int]:
        """The phases that could not be judged."""
        unjudged = ("non-finite", "undecided")
        return frozenset(outcome.phase for outcome in self.phases if outcome.verdict in unjudged)

    @property
    def ok(self) -> bool:
        """Every phase was compared, and rounding explains every difference."""
        return all(outcome.verdict in PASSES for outcome in self.phases)

    def __str__(self) -> str:
        return "\n".join([*map(str, self.phases), *(f"note: {note}" for note in self.notes)])
