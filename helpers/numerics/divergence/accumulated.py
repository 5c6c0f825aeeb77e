"""Judge outputs that carry the rounding of every module before them, as in a saved trace.

A trace holds how much each tensor magnifies a perturbation. The outputs that have passed so far
show how large a perturbation the two runs' rounding amounts to.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from helpers.numerics.distances import ONE_ROW, Distance, as_rows, distance
from helpers.numerics.divergence.judging import OWN_ULPS, Judge
from helpers.numerics.tensors import coarsest, is_fp8, is_inexact
from helpers.numerics.ties import MATCHED_ON, Choice, Ties, nearest_rows
from helpers.numerics.tolerance import BLIND, Noise, allowance, storage_allowance
from helpers.numerics.trace.data import MODEL, Call, Decision, Gain, Slot, Trace
from helpers.numerics.trace.sensitivity import FP8_ULPS, scaled

MOST_INHERITED = 10  # ULPs of noise that are assumed at most, where none was measured
UNSTABLE = 8  # A's gain counts up to this many times B's, so that neither excuses its own formula
SMALL = 0.125  # a share of the rows, or a typical row's error, that leaves the scale as it was
SPREAD = 2  # after a near-tie, most rows may be off by this many times a call's worst input


class Accumulated:
    """Judges the outputs of two runs in order, without rerunning either.

    Attributes:
        judge: Its noise grows with each output that passes.
        largest: The largest error of a whole tensor that has passed.
        blind: The tensors that passed where rounding could hide any bug.
        after_ties: Those that passed only because a near-tie fell the other way.
    """

    def __init__(self, first: Judge) -> None:
        self.pairing, self.judge = first.pairing, first.using(self._noise)
        self.flips = ChoiceFlips(self.pairing.a, self.pairing.b)
        self.largest = 0.0
        self.blind: list[Slot] = []
        self.after_ties: list[Slot] = []
        self._dtype = torch.float64  # the coarsest so far
        self._perturbation = 0.0  # in every module, that would cause the errors seen so far
        self._inherited = 0.0  # the largest of those errors
        self._from_submodules: dict[Call | None, float] = defaultdict(float)

    def is_wrong(self, slot: Slot, after_bug: bool) -> bool:
        """Judge the next output. After a bug, errors no longer show how large the rounding is."""
        judge, is_float = self.judge, is_inexact(self.pairing.a[slot].dtype)
        self._dtype = coarsest([self._dtype, judge.dtypes[slot.call]])
        if not after_bug:
            self.flips.advance(slot.call, self._dtype, self._perturbation)
        found, verdict = judge.distance(slot), judge.verdict(slot)
        if found is None or verdict.status == "equal" or found.worst() == math.inf:
            return verdict.wrong
        wrong = verdict.wrong
        if wrong and judge.criteria.by_rounding:
            wrong = not (self._is_reordered(slot) or self._follows_near_tie(slot, found))
            if not wrong:
                self.after_ties.append(slot)
        elif is_float and not (wrong or after_bug):
            self._learn(slot, found)
            if verdict.status == "inconclusive":
                self.blind.append(slot)
        if is_float:
            caller = self.pairing.paired_caller(slot.call)
            self._from_submodules[caller] = max(self._from_submodules[caller], found.whole)
        return wrong

    def _learn(self, slot: Slot, found: Distance) -> None:
        """Update the perturbation, up to one ULP, or a slowly growing error would excuse itself."""
        self.largest = max(self.largest, found.whole)
        self._inherited = max(self._inherited, found.worst())
        if gain := self._gain(slot):
            whole, rows, _ = gain.accumulated
            by_row = float((found.local / (1 + rows.clamp(min=whole))).max())
            seen = max(found.whole / (1 + whole), by_row / ONE_ROW)
            self._perturbation = max(self._perturbation, min(seen, allowance(self._dtype, 1)))

    def _noise(self, slot: Slot, dtype: torch.dtype) -> Iterator[Noise]:
        if (gain := self._gain(slot)) is None:
            yield inherited_noise(self._inherited, coarsest([dtype, self.judge.dtypes[MODEL]]))
            return
        local = scaled(gain.local, _ulp(dtype))
        accumulated = scaled(gain.accumulated, self._perturbation)
        whole = local.whole + accumulated.whole
        rows = whole + local.rows + accumulated.rows  # in so few samples, a row is small by luck
        yield Noise(whole, rows, local.scale + accumulated.scale)

    def _gain(self, slot: Slot) -> Gain | None:
        ours = self.pairing.a.gains.get(slot)
        theirs = None if slot.is_input else self.pairing.b.gains.get(self.pairing.slots[slot])
        if ours is None or theirs is None:
            return ours
        capped = []
        for noise, other in zip(ours, theirs, strict=True):
            most = UNSTABLE * (1 + other.whole)
            capped.append(scaled(noise, most / noise.whole) if noise.whole > most else noise)
        return Gain(*capped)

    def _is_reordered(self, slot: Slot) -> bool:
        """Return whether a near-tie has only changed the order of a tensor's picks or rows."""
        stored = self.pairing.counterpart(slot, self.pairing.b)
        if not (self.flips.reordered and stored and stored.shape) or stored.dtype.is_complex:
            return False
        a = as_rows(self.pairing.a[slot].load())
        b = as_rows(stored.load()).to(a.device)
        if a.shape[-1] in {decision.choice.kind[1] for decision in self.pairing.a.decisions}:
            found = distance(b.double().sort().values, a.double().sort().values)
            if not self.judge.verdict(slot, found).wrong:
                return True
        if not (slot.call.module and is_inexact(a.dtype)):
            return False
        found = distance(_in_order_of(a, b), a, self.judge.dtypes[slot.call])  # grouped by expert
        return not self.judge.verdict(slot, found).wrong

    def _follows_near_tie(self, slot: Slot, found: Distance) -> bool:
        """Return whether a near-tie explains it. That spoils some rows, which touch the others."""
        call, flips, judge = slot.call, self.flips, self.judge
        if not flips.first:
            return False
        if not is_inexact(self.pairing.a[slot].dtype):
            return True
        rows = found.rows.sort().values
        typical = float(rows[int((len(rows) - 1) * (1 - flips.share) / 2)])
        floats = [one for one in judge.inputs(call) if is_inexact(self.pairing.a[one].dtype)]
        inherited = max(
            [self._from_submodules[call], *(d.whole for d in map(judge.distance, floats) if d)]
        )
        gain = self._gain(slot)
        growth = max(1.0, gain.local.whole if gain else 0.0)
        own = storage_allowance(self._dtype) or allowance(self._dtype, OWN_ULPS)
        limit = own + growth * (_ulp(self._dtype) + SPREAD * inherited)
        if typical > limit and flips.share < 1 and not call.backward:
            return False
        few_spoilt = max(flips.share, 1 / len(rows), typical) < SMALL and not call.backward
        scale_alone = Distance(_ulp(torch.float64), 0 * rows, 0 * rows, found.scale)
        if few_spoilt and judge.verdict(slot, scale_alone).wrong:  # it is the median row's scale
            return False
        if typical >= BLIND or (typical > limit and call == MODEL):  # then no row agrees
            self.blind.append(slot)
        return True


def inherited_noise(error: float, dtype: torch.dtype) -> Noise:
    """Return the noise to assume where none was measured: one ULP more than an earlier error."""
    size = min(error + _ulp(dtype), MOST_INHERITED * _ulp(dtype)) if error else 0.0
    return Noise(size, torch.full((1,), size, dtype=torch.float64, device="cpu"), size)


class ChoiceFlips:
    """Goes through A's discrete choices in order, each against the one of its kind and turn in B.

    Attributes:
        reordered: Whether a near-tie has changed the order of some picks.
        first: The first call to finish after a near-tie picked something else, if one has.
        count: How many decisions did so at that choice.
        refused: How many fell the other way before then, by more than a near-tie.
        share: The largest share of one choice's decisions that have picked something else.
    """

    def __init__(self, a: Trace, b: Trace) -> None:
        self.reordered, self.count, self.refused, self.share = False, 0, 0, 0.0
        self.first: Call | None = None
        self._order = {call: place for place, call in enumerate(a.outputs)}
        theirs: dict[tuple[int, int], deque[Choice]] = defaultdict(deque)
        for decision in b.decisions:
            theirs[decision.choice.kind].append(decision.choice)
        self._waiting = deque(
            (ours, theirs[ours.choice.kind].popleft())
            for ours in a.decisions
            if theirs[ours.choice.kind]
        )

    def advance(self, call: Call, dtype: torch.dtype, perturbation: float) -> None:
        """Judge the choices that came before the end of `call`."""
        while self._waiting and self._order.get(self._waiting[0][0].before, 0) <= self._order[call]:
            self._judge(*self._waiting.popleft(), dtype, perturbation)

    def _judge(
        self, ours: Decision, theirs: Choice, dtype: torch.dtype, perturbation: float
    ) -> None:
        if torch.equal(ours.choice.picked, theirs.picked):
            return
        noise = ours.gains[0] * torch.finfo(dtype).eps + ours.gains[1] * perturbation
        moved = ours.choice._replace(scores=ours.choice.scores.double() + noise[:, None])
        ties = Ties(dtype)
        ties.add([ours.choice], [[moved]])
        followed = ties.follow(0, theirs)
        fits = ours.choice.picked.shape == followed.shape
        flipped = _other_picks(theirs, ours.choice.picked if fits and self.first else followed)
        if ties.refused and not self.first:
            self.refused += ties.refused
        elif not self.refused:
            self.reordered = True
            self.share = max(self.share, flipped / len(followed))
            if flipped and not self.first:
                self.count, self.first = flipped, ours.before


def _other_picks(choice: Choice, picked: Int[Tensor, "rows picks"]) -> int:
    """Count the rows with other picks. The order of a top-k does not count, but a sort's does."""
    options, picks = choice.kind
    ours, theirs = (x if picks == options else x.sort().values for x in (choice.picked, picked))
    return int((ours != theirs).any(1).sum())


def _in_order_of(
    ours: Shaped[Tensor, "rows width"], theirs: Shaped[Tensor, "rows width"]
) -> Shaped[Tensor, "rows width"]:
    """Return, for each of our rows, the nearest of theirs."""
    # On the CPU, since TF32 on a GPU would blur the distances between similar rows.
    starts = (x[:, :MATCHED_ON].cpu().float().nan_to_num(0, 0, 0) for x in (ours, theirs))
    return theirs[nearest_rows(*starts).to(theirs.device)]


def _ulp(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (FP8_ULPS if is_fp8(dtype) else 1)
