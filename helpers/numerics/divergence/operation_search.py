"""Name the operation of model B, and its line, at which a module's own code makes its error."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from helpers.numerics.divergence import accusations
from helpers.numerics.divergence.attribution import error_between
from helpers.numerics.divergence.call_watching import Target, WatchedCall
from helpers.numerics.divergence.culprit import Culprit
from helpers.numerics.divergence.dataflow import Cut, Value, Visit
from helpers.numerics.divergence.descent import MINOR, SHARE, Descent, Parting
from helpers.numerics.divergence.likeness import are_alike
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.divergence.sensitivity import with_part
from helpers.numerics.divergence.tracing import Call
from helpers.numerics.divergence.unseen_code import find_writer
from helpers.numerics.tensors import overwrite

MOST_TRIALS, MOST_WRITERS = 12, 3
ONE_SIDED = "only one model computes this tensor"
NOT_AGAIN = "the difference did not show when the operators were watched"


class OperationSearch:
    """Watches one call in both models. B's submodules hand it A's outputs, so no error comes in."""

    def __init__(
        self, pairing: Pairing, maker: Call, targets: tuple[Target, Target], dtype: torch.dtype
    ) -> None:
        self.pairing, self.twin, self.target = pairing, pairing.calls[maker], targets[1]
        self._from_a = {theirs: ours for ours, theirs in pairing.places.items()}
        self.a = WatchedCall(pairing.a.run, maker, pairing.calls, targets[0])
        self.b = self._run_b()
        self.descent = Descent(self.a.flow, self.b.flow, dtype)

    def culprit(self, error: float) -> Culprit:
        """`error` is what the target had in the runs that nothing watched."""
        a, b = self.a.result, self.b.result
        if failure := self.a.flow.failure or self.b.flow.failure:
            return Culprit(f"its operators could not be followed: {failure}")
        if a is None or b is None:
            return self.stopped_gradient() or Culprit(ONE_SIDED)
        watched = self.descent.error(a, b)
        if not watched or watched < min(error / MINOR, self.descent.allowed(a, b)):
            return Culprit(NOT_AGAIN)
        start = Parting(a, b)
        partings = self.descent.partings(start)
        if len(self._suspects(partings)) > 1 and (cure := self._earliest_cure(start, partings)):
            partings = self.descent.partings(cure)
        return self._accuse(partings)

    def stopped_gradient(self) -> Culprit | None:
        """For a gradient that only one model gives, the place at which the other stops it."""
        ours, theirs = self._own_cuts()
        if not self.target.call.backward:
            return None
        return accusations.of_cuts([], theirs) if self.a.result else accusations.of_cuts(ours, [])

    def _accuse(self, partings: list[Parting]) -> Culprit:
        at, suspects = partings[0], self._suspects(partings)
        lacking = list({v: None for at in partings for v in self.descent.unshared(at, in_a=True)})
        in_one_place = len({one.b for one in partings}) == 1
        if in_one_place and (writer := self.descent.overwriter(at)):
            return accusations.of_overwriting(writer, at.user)
        for value in [value for value in suspects if value.overwrites is not None][:MOST_WRITERS]:
            find_writer(value, self._run_b)
        if len(suspects) == 1 and _has_unknown_inputs(suspects[0]):
            suspects = self._dead_ends(at, before=suspects[0]) + suspects
        ours, theirs = self._own_cuts() if at.a.site.node or at.b.site.node else ([], [])
        if bool(suspects) != bool(lacking):  # one model's gradient has a part that the other lacks
            cut = accusations.of_cuts(ours, []) if suspects else accusations.of_cuts([], theirs)
            if cut:
                return cut
        may_be_cut = theirs and not any(value.site.is_custom for value in suspects)
        if len(suspects) > 1 or may_be_cut or not in_one_place:
            return accusations.of_several(suspects, theirs)
        return accusations.of_parting(at, at.b in suspects, lacking)

    def _suspects(self, partings: list[Parting]) -> list[Value]:
        """Several operands that differ may only be arranged otherwise, so their users count."""
        found = {value for at in partings for value in self.descent.unshared(at, in_a=False)}
        if len({at.b for at in partings}) > 1:
            found |= {at.user for at in partings if at.user}
        return sorted(found, key=lambda value: value.number)

    def _earliest_cure(self, start: Parting, partings: list[Parting]) -> Parting | None:
        """A value of B that, replaced by one of A's, mends the result. What follows is harmless."""
        limit = min(self.descent.allowed(start.a, start.b), self.descent.error(*start[:2]) / SHARE)
        for a, b in islice(self._trials(partings), MOST_TRIALS):
            with suppress(Exception):  # the model may not survive the replacement
                mended = self._run_b((b.number, partial(_replace, a.values))).result
                if mended and self.descent.error(start.a, mended) <= limit:
                    return Parting(a, b)
        return None

    def _trials(self, partings: list[Parting]) -> Iterator[tuple[Value, Value]]:
        """B's suspects in order, each with the two values of A's that are nearest to it."""
        lacking = [value for at in partings for value in self.descent.unshared(at, in_a=True)]
        options = dict.fromkeys(x for value in lacking for x in (*value.inputs, value))
        ends = {at.b for at in partings} if len(partings) == 1 else set()
        for b in self._suspects(partings):
            if b.operation and not (b.is_view or b in ends):
                fitting = [a for a in options if a.values.shape == b.values.shape]
                fitting.sort(key=lambda a: error_between(b.values, a.values.cpu()))
                yield from ((a, b) for a in fitting[:2])

    def _dead_ends(self, at: Parting, before: Value) -> list[Value]:
        """Values that A lacks and no operator reads. Unseen code may have read them."""
        values = self.b.flow.values
        read = {one for value in values for one in value.inputs}
        unread = (v for v in values[: before.number] if v not in read and not v.is_blank)
        return [v for v in unread if v.operation and not self.descent.twin(v, False, at)]

    def _own_cuts(self) -> tuple[list[Cut], list[Cut]]:
        """The gradients that only A stops, and those that only B does."""

        def only(cuts: list[Cut], others: list[Cut]) -> list[Cut]:
            stopped = [other.value.values.cpu() for other in others]
            return [c for c in cuts if not any(are_alike(c.value.values.cpu(), x) for x in stopped)]

        return only(self.a.flow.cuts, self.b.flow.cuts), only(self.b.flow.cuts, self.a.flow.cuts)

    def _run_b(self, visit: Visit | None = None) -> WatchedCall:
        others = set(self.pairing.calls.values())
        return WatchedCall(self.pairing.b.run, self.twin, others, self.target, self._patch, visit)

    def _patch(self, call: Call, path: str, values: Tensor) -> Tensor:
        if (place := self._from_a.get((call, path))) is None:
            return values
        return with_part(values, self.pairing.a.made[place[0]][place[1]], self.pairing.b.run.select)


def _has_unknown_inputs(value: Value) -> bool:
    return value.overwrites is not None or value.operation == "aten.lift_fresh"


def _replace(new: Tensor, values: Tensor) -> None:
    overwrite(values, new.to(values))
