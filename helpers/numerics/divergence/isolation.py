"""Tell the root causes of an error from the modules that inherit it, by a patched rerun.

Model B runs again, and each module's output is replaced by model A's as soon as it has been
recorded. No error can then travel, so any that remains is the module's own.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from helpers.numerics.distances import as_rows
from helpers.numerics.divergence.judging import Judge, distance_between
from helpers.numerics.report import noting_failure
from helpers.numerics.tensors import coarsest, is_fp8, is_inexact
from helpers.numerics.ties import OpRecorder, Ties
from helpers.numerics.tolerance import Noise
from helpers.numerics.trace.data import MODEL, Slot
from helpers.numerics.trace.record import ModelProgram, record
from helpers.numerics.trace.sensitivity import Perturber, Sample
from helpers.numerics.trace.store import TensorStore
from helpers.runtime.text import counted

SEEDS = 2  # perturbed runs of model A, at most, in each dtype
PUSH_ULPS = 3  # a whole number that changes under a perturbation this large is a near-tie
PUSHES = 3  # each goes both ways


class Live(NamedTuple):
    """The two models, ready to run again, and the store that holds their runs."""

    a: ModelProgram
    b: ModelProgram
    store: TensorStore


class Isolation:
    """Model B's modules, each cut off from the errors of the others.

    Args:
        first: The judge of the first runs.
        suspects: The outputs that differ in those by more than one module's rounding.

    Attributes:
        judge: That of the patched rerun, with the noise that perturbing model A shows.
        near_ties: Whether a near-tie fell the other way, which explains any error after it.
    """

    def __init__(
        self, first: Judge, live: Live, suspects: Sequence[Slot], notes: list[str]
    ) -> None:
        self.pairing, self.live, self.suspects, self.notes = first.pairing, live, suspects, notes
        self.near_ties = self._wide_margin = False
        self._samples: dict[tuple[torch.dtype, int, float], tuple[set[Slot], Sample]] = {}
        self._pushed: dict[torch.dtype, list[dict[Slot, Tensor]]] = {}
        self.judge = self._rerun(first)
        if not first.criteria.exact:
            wrong = next((slot for slot in suspects if self.judge.verdict(slot).wrong), None)
            if wrong:
                with noting_failure(notes, "rerun model B with model A's discrete choices"):
                    self._follow_near_ties(wrong)

    def is_wrong(self, slot: Slot) -> bool:
        """Return whether an output is wrong although no earlier error reached its module."""
        if not self.judge.verdict(slot).wrong:
            return False
        if self.judge.criteria.exact or self._wide_margin or not self._is_hidden_near_tie(slot):
            return True
        self.near_ties = True
        return False

    def _rerun(self, judge: Judge) -> Judge:
        patch = self.pairing.patch_from_a(self.live.b.select)
        return judge.using(self._noise, record(self.live.b, self.live.store, patch, self.pairing.a))

    @cached_property
    def _perturber(self) -> Perturber:
        """Only the inputs that either model takes in its working dtype are perturbed."""
        a, b = self.pairing.a, self.pairing.b
        rounded = [
            path
            for path, x in a.inputs[MODEL].items()
            if coarsest([x.dtype, b.inputs[MODEL].get(path, x).dtype]) == self.judge.dtypes[MODEL]
        ]
        return Perturber(self.live.a, a, self.live.store, self.pairing.slots, rounded, self.notes)

    @cached_property
    def _in_doubt(self) -> set[Slot]:
        """The tensors whose noise may be asked for. One perturbed run measures them all."""
        slots = {slot for slot in self.suspects if self.judge.screen(slot).wrong}
        calls = {call for slot in slots for call in (slot.call, *self.pairing.a.callers(slot.call))}
        return slots | {Slot(c, path, True) for c in calls for path in self.pairing.a.inputs[c]}

    def _noise(self, slot: Slot, dtype: torch.dtype) -> Iterator[Noise]:
        """Yield the noise after each further perturbed run.

        For a gradient, the last run only rounds to `dtype`: that can tie the values of a max-pool.
        """
        self._perturber.require_repeated(slot)
        runs = [(seed, 1) for seed in range(SEEDS)]
        if slot.call.backward:
            runs.append((0, 0))
        samples = []
        for seed, ulps in runs:
            if found := self._sample(dtype, seed, ulps, {slot}).distances.get(slot):
                samples.append(found)
                yield Noise.of(samples).pooled()

    def _sample(self, dtype: torch.dtype, seed: int, ulps: float, needed: set[Slot]) -> Sample:
        key = dtype, seed, ulps
        if key not in self._samples or not needed <= self._samples[key][0]:
            slots = self._in_doubt | needed
            self._samples[key] = slots, self._perturber.sample(dtype, seed, slots, ulps)
        return self._samples[key][1]

    def _follow_near_ties(self, wrong: Slot) -> None:
        """Rerun B with each near-tie falling as it did in A, and judge that run from now on."""
        if not (choices := self._perturber.baseline.choices):
            return
        dtype = coarsest(dtype for dtype in self.judge.dtypes.values() if not is_fp8(dtype))
        ties = Ties(dtype)
        ties.add(choices, [self._sample(dtype, seed, 1, set()).choices for seed in range(SEEDS)])
        with OpRecorder(ties.follow):
            followed = self._rerun(self.judge)
        if ties.refused:
            self._wide_margin = True
            self.notes.append(wide_margins(ties.refused))
        if not ties.followed:
            return
        with OpRecorder():  # this turns compilation off, which must not be what fixes the error
            watched = self._rerun(self.judge)
        if watched.verdict(wrong).wrong:
            self.notes.append(f"{counted(ties.followed, 'near-tie')} fell the other way")
            self.judge, self.near_ties = followed, True
            del self._in_doubt

    def _is_hidden_near_tie(self, slot: Slot) -> bool:
        """Return whether a near-tie that no operator shows, as in a kernel, explains an output.

        It does if a small perturbation changes the same whole numbers among the call's outputs,
        and this output is right in the other rows.
        """
        pairing, judge, call = self.pairing, self.judge, slot.call
        outputs = [s for p in pairing.a.outputs[call] if (s := Slot(call, p)) in pairing.slots]
        if any(judge.distance(one) is None for one in outputs):
            return False
        flipped = None
        for one in outputs:
            if not is_inexact(pairing.a[one].dtype) and judge.verdict(one).wrong:
                pushed = [run[one] for run in self._pushes(judge.precision(call)) if one in run]
                if (flipped := _flipped_rows(*self._on_cpu(one), pushed)) is None:
                    return False
        if flipped is None or not is_inexact(pairing.a[slot].dtype):
            return flipped is not None
        a, b = self._on_cpu(slot)
        if a.numel() % len(flipped):
            return False
        rest = b.reshape(len(flipped), -1).where(~flipped[:, None], a.to(b).view(len(flipped), -1))
        found = distance_between(rest.reshape(a.shape), a, judge.dtypes[call])
        return not judge.verdict(slot, found).wrong

    def _on_cpu(self, slot: Slot) -> tuple[Tensor, Tensor]:
        theirs = self.pairing.counterpart(slot, self.judge.b)
        assert theirs
        return self.pairing.a[slot].load().cpu(), theirs.load().cpu()

    def _pushes(self, dtype: torch.dtype) -> list[dict[Slot, Tensor]]:
        if dtype not in self._pushed:
            pushes = product(range(PUSHES), (PUSH_ULPS, -PUSH_ULPS))
            self._pushed[dtype] = [self._perturber.integer_outputs(dtype, *one) for one in pushes]
        return self._pushed[dtype]


def wide_margins(count: int) -> str:
    """Return the note for discrete choices that differ by more than rounding explains."""
    return f"{counted(count, 'discrete choice')} fell the other way, by more than a near-tie"


def _flipped_rows(
    a: Int[Tensor, "*shape"], b: Int[Tensor, "*shape"], pushed: list[Tensor]
) -> Bool[Tensor, " rows"] | None:
    """Return the rows in which whole numbers differ. None unless a push changes those too."""
    if not (others := [x for x in pushed if x.shape == a.shape]):
        return None
    has_rows = a.ndim > 1 and a.shape[-1] > 1

    def rows(values: Tensor) -> Tensor:
        return as_rows(values.long()) if has_rows else values.long().reshape(-1, 1)

    def changes(values: Tensor) -> Tensor:
        """Return which values differ, and in a last column whether the row is another set."""
        other_set = (rows(values).sort().values != rows(a).sort().values).any(1, keepdim=True)
        return torch.cat([rows(values) != rows(a), other_set], dim=1)

    unsteady = torch.stack([changes(x) for x in others]).any(0)
    return None if (changes(b) & ~unsteady).any() else changes(b).any(1)
