"""Tell the modules that make an error from those that inherit it, by experiment.

Model B runs again, and each module's output is replaced by model A's as soon as it has been
measured. No error can then travel, so any that remains was made on the spot.
"""

import math
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from helpers.numerics.comparison import compare
from helpers.numerics.distances import as_rows, distance
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.divergence.sensitivity import Sensitivity, tipped_rows, with_part
from helpers.numerics.divergence.tracing import MODEL, Call, Place, Trace
from helpers.numerics.model_run import Run
from helpers.numerics.tensors import coarsest, is_fp8, is_inexact
from helpers.numerics.ties import OpRecorder
from helpers.numerics.tolerance import allowance, storage_allowance
from helpers.runtime.text import counted

OWN_STEPS = 3  # what one module's rounding adds, in steps of the dtype
GROWTH = 4  # how many times the effect of one step in its inputs a module may be off


class Verdict(NamedTuple):
    """What a call made when no earlier error reached it. `maker` is None for the inputs."""

    own_error: float
    faulty: bool
    maker: Call | None


def error_between(b: Tensor, a: Tensor, dtype: torch.dtype | None = None) -> float:
    """The relative error of `b`, with the last axis as a row. Other shapes are infinitely far."""
    if a.shape != b.shape or a.is_complex() != b.is_complex():
        return math.inf
    if a.dtype == b.dtype and a.itemsize > 1 and torch.equal(a, b):
        return 0.0
    return distance(as_rows(b), as_rows(a), dtype).worst()


def own_allowance(dtype: torch.dtype, b: Tensor, a: Tensor, steps: float = OWN_STEPS) -> float:
    """What rounding explains in a tensor without any experiment. For whole numbers, nothing."""
    if not (is_inexact(a.dtype) or is_inexact(b.dtype)):
        return 0.0
    return allowance(dtype, steps / 6 if is_fp8(dtype) else steps) + storage_allowance(
        a.dtype, b.dtype
    )


class Isolated:
    """Model B's modules, each cut off from the errors of the others.

    Attributes:
        notes: What was found about discrete choices.
    """

    def __init__(
        self,
        a: Trace,
        run_b: Run,
        dtypes: dict[Call, torch.dtype],
        exact: bool,
        pairing: Pairing | None = None,
    ) -> None:
        self.a, self.run_b, self.dtypes, self.exact = a, run_b.repeatable(), dtypes, exact
        self.pairing = pairing or Pairing(a, Trace(self.run_b), {}, same_inputs=True)
        self._from_a = {theirs: ours for ours, theirs in self.pairing.places.items()}
        self.sensitivity = Sensitivity(a, self.pairing.places, self._coarse_inputs())
        self.notes: list[str] = []
        self._wide_margin = False
        self._judged, self._precision = cache(self._judge), cache(self._precision_of)
        self.plain = Trace(self.run_b, self._patch)
        if not exact and (faulty := next(filter(self._is_faulty, self._from_a.values()), None)):
            with suppress(Exception):  # then no choice is excused
                self._follow_near_ties(faulty)

    def verdict(self, call: Call, path: str) -> Verdict:
        error, faulty = self._judged((call, path))
        if faulty and not self.exact and not self._wide_margin:
            faulty = not self._only_near_ties(call, path)
        maker: Call | None = call
        while faulty and maker and self._was_given_an_error(maker):
            maker = self.pairing.paired_caller(maker)  # whose code made the input
        return Verdict(error, faulty, maker)

    def _patch(self, call: Call, path: str, values: Tensor) -> Tensor:
        if (place := self._from_a.get((call, path))) is None:
            return values
        return with_part(values, self.a.made[place[0]][place[1]], self.run_b.select)

    def _is_faulty(self, place: Place) -> bool:
        return self._judged(place)[1]

    def _judge(self, place: Place) -> tuple[float, bool]:
        """B's error at one place, and whether that is more than rounding explains."""
        if (b := self.pairing.from_b(self.plain, place)) is None:
            return math.inf, True
        return self._weigh(place, b, given=False)

    def _weigh(self, place: Place, b: Tensor, given: bool) -> tuple[float, bool]:
        call, path = place
        a = (self.a.given if given else self.a.made)[call][path]
        error = error_between(b, a, self.dtypes[call])
        if self.exact:
            return error, error > 0 or not compare(b, a).equal
        if error <= own_allowance(self.dtypes[call], b, a):
            return error, False
        dtype = self._precision(self.pairing.paired_caller(call) or call if given else call)
        limit = own_allowance(dtype, b, a)
        if not 0 < limit < error < math.inf:
            return error, error > limit
        shifts = self.sensitivity.shifts(dtype, place, given)
        effects = (error_between(a.to(shift) + shift, a, dtype) for shift in shifts)
        return error, not any(error <= limit + GROWTH * effect for effect in effects)

    def _precision_of(self, call: Call) -> torch.dtype:
        """A call's own precision, or its caller's if that has already rounded its inputs."""
        dtype = self.dtypes[call]
        caller = self.pairing.paired_caller(call)
        if caller is None or self.dtypes[caller] == self.dtypes[MODEL] == dtype:
            return dtype
        for way in {call, call.going(False)}:
            for path, b in self._inputs(way).items():
                a = self.a.given[way][path]
                if is_inexact(a.dtype) and error_between(b, a) > own_allowance(dtype, b, a):
                    return coarsest([dtype, self._precision(caller)])
        return dtype if call.going(False) in self.pairing.calls else self._precision(caller)

    def _inputs(self, call: Call) -> dict[str, Tensor]:
        """What a call's counterpart was given in the isolated run, by A's paths."""
        twin = self.pairing.calls.get(call.going(False))
        theirs = self.plain.given[twin.going(call.backward)] if twin else {}
        found = {path: theirs.get(other) for path, other in self.pairing.inputs(call).items()}
        ours = self.a.given[call]
        return {p: b for p, b in found.items() if b is not None and b.shape == ours[p].shape}

    def _was_given_an_error(self, call: Call) -> bool:
        return any(self._weigh((call, p), b, given=True)[1] for p, b in self._inputs(call).items())

    def _coarse_inputs(self) -> set[str]:
        """The inputs that either model takes in its working precision. Others are exact."""
        ours, theirs = self.a.given[MODEL], self.pairing.b.given[MODEL]
        dtype = self.dtypes[MODEL]
        pairs = {path: [x.dtype, theirs.get(path, x).dtype] for path, x in ours.items()}
        return {path for path, dtypes in pairs.items() if coarsest(dtypes) == dtype}

    def _follow_near_ties(self, faulty: Place) -> None:
        """Run B again, with each near-tie falling as it did in A."""
        working = coarsest(dtype for dtype in self.dtypes.values() if not is_fp8(dtype))
        if not (ties := self.sensitivity.ties(working)):
            return
        with OpRecorder(ties.follow):
            followed = Trace(self.run_b, self._patch)
        if ties.refused:
            self._wide_margin = True
            choices = counted(ties.refused, "discrete choice")
            self.notes.append(f"{choices} fell the other way, by more than a near-tie")
        if ties.followed and self._shows_when_watched(faulty):
            self.notes.append(f"{counted(ties.followed, 'near-tie')} fell the other way")
            self.plain = followed
            self._judged.cache_clear()
            self._precision.cache_clear()

    def _shows_when_watched(self, place: Place) -> bool:
        """Watching turns compilation off, and that must not be what cures a fault."""
        with OpRecorder():
            b = self.pairing.from_b(Trace(self.run_b, self._patch), place)
        return b is None or self._weigh(place, b, given=False)[1]

    def _only_near_ties(self, call: Call, path: str) -> bool:
        """For a choice that no operator shows: are all changed rows ones that a small push tips?"""
        ours = self.a.made[call]
        paired = [p for p in ours if (call, p) in self.pairing.places]
        theirs = {p: self.pairing.from_b(self.plain, (call, p)) for p in paired}
        if any(b is None or b.shape != ours[p].shape for p, b in theirs.items()):
            return False
        tied = None
        for whole in (
            p for p in paired if not is_inexact(ours[p].dtype) and self._is_faulty((call, p))
        ):
            runs = self.sensitivity.pushed(self._precision(call))
            pushed = [run.made.get(call, {}).get(whole) for run in runs]
            if (tied := tipped_rows(ours[whole], theirs[whole], pushed)) is None:
                return False
        a, b = ours[path], theirs[path]
        if tied is None or b is None or not is_inexact(a.dtype):
            return tied is not None
        if a.numel() % len(tied):
            return False
        steady = b.reshape(len(tied), -1).where(~tied[:, None], a.to(b).reshape(len(tied), -1))
        return not self._weigh((call, path), steady.reshape(a.shape), given=False)[1]
