"""The verdict of `check_precision`."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from helpers.checks.precision.losses import LostPrecision
from helpers.numerics.report import CheckReport
from helpers.runtime.text import counted, some_of

SHOWN = 5
MEANINGS = {
    "overflowed": "with values beyond the range of a dtype",
    "different": "with other values, which no rounding explains: is it the right checkpoint?",
    "widened": "rounded and then widened again, so the dtype looks right",
    "narrowed": "rounded to a narrower dtype",
    "quantised": "quantised after the checkpoint was written; the error was not measured",
    "rounding": "rounded, within the tolerance",
}


@dataclass(frozen=True, repr=False)
class PrecisionReport(CheckReport):
    """What a model has lost. `evidence` has each finding's tensors, worst first.

    Attributes:
        losses: Every tensor that is not as its source has it, by name, worst first.
        intact: The tensors whose every value is its source's.
        uncompared: Why each of the model's other tensors was not compared. `reasons` sums it up.
        unused: The checkpoint's tensors that were not found in the model.
        unverified: Those of `uncompared` that came from the checkpoint, or stand for a tensor that
            did. While there are any, the result is inconclusive and not `ok`.
    """

    losses: Mapping[str, LostPrecision] = field(default_factory=dict)
    intact: tuple[str, ...] = ()
    uncompared: Mapping[str, str] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    unverified: tuple[str, ...] = ()
    names: ClassVar[Collection[str]] = tuple(MEANINGS)

    @property
    def ok(self) -> bool:
        """Nothing was found but `rounding`, and no loaded tensor went uncompared."""
        return super().ok and not self.unverified

    def __str__(self) -> str:
        first, rest = super().__str__().split("\n", 1)
        if super().ok and self.unverified:
            first = first.replace("NOT OK", "INCONCLUSIVE")
        gap = f" ({counted(len(self.uncompared), 'tensor')} not compared)" * bool(self.uncompared)
        return f"{first}{gap}\n{rest}"

    def _not_looked_for(self) -> frozenset[str]:
        """Any finding could be in a tensor that was skipped."""
        return frozenset(self.names if self.uncompared else ())

    def _evidence_lines(self) -> Iterator[str]:
        for kind, losses in self.evidence.items():
            yield f"{kind}: {counted(len(losses), 'tensor')} {MEANINGS[kind]}"
            for computed in (False, True):  # a small error in a frequency must not be crowded out
                group = [loss for loss in losses if loss.computed == computed]
                yield from (f"  {loss}" for loss in group[:SHOWN])
                if rest := Counter(loss.route for loss in group[SHOWN:]):
                    routes = some_of(f"{count:,} {route}" for route, count in rest.most_common())
                    yield f"  and {rest.total():,} more in .losses, none worse: {routes}"
