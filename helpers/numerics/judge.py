"""Decide whether rounding explains the difference between a function and its reference.

A few ULPs settle most cases. Beyond them, experiments decide: a trained model has tokens at which
it magnifies rounding a hundred times, and a router has near-ties.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor

from helpers.numerics.distances import Distance, distance
from helpers.numerics.noise import PerturbLayers
from helpers.numerics.report import noting_failure
from helpers.numerics.tensors import is_inexact
from helpers.numerics.ties import Choice, OpRecorder, Ties, replaying
from helpers.numerics.tolerance import Noise, Tolerance
from helpers.numerics.working_dtype import Unquantised
from helpers.runtime.text import counted

# Token ids cannot be perturbed, so a function of them may be off by this many ULPs in any case.
ID_ULPS = {"layout": 5, "inaccurate": 12}
NOISE_RUNS = 3

Parts = list[Shaped[Tensor, "rows ..."]]


class Reference(NamedTuple):
    """Trusted outputs, and the call that gives them. With a seed, it perturbs any float input."""

    outputs: Parts
    run: Callable[[int | None], Parts]


class Excess(NamedTuple):
    """The first part that rounding does not explain, counted through all the references."""

    part: int
    row: int
    text: str


class Judge:
    """Compares a function's outputs with references, and measures their noise where it must.

    Args:
        actual: A part for each output of each reference, of the same shape.
        rerun: Computes them again. It is called only if they exceed the tolerance.
        ulps: What passes without an experiment.

    Attributes:
        notes: What the experiments found that the verdict rests on, and which could not run.
        loosest: The largest error of a whole part that rounding would have explained.
        inconclusive: Why finding no excess is no pass. It is empty if it is one.
    """

    def __init__(
        self, actual: Parts, rerun: Callable[[], Parts], dtype: torch.dtype, ulps: float
    ) -> None:
        self.actual, self.rerun, self.dtype, self.ulps = actual, rerun, dtype, ulps
        self.ties = Ties(dtype)
        self.notes: list[str] = []
        self.loosest = 0.0
        self.inconclusive = ""
        self._expected: Parts = []
        self._noise: dict[int, Noise] = {}  # of each part that has been in doubt

    def first_excess(self, references: Sequence[Reference]) -> Excess | None:
        """Return the first part whose error neither rounding nor a near-tie explains."""
        found = None
        for reference in references:
            parts = range(len(self._expected), len(self._expected) + len(reference.outputs))
            self._expected += reference.outputs
            if self._first_wrong(self.actual, parts):
                if is_inexact(self.dtype):
                    self._measure_noise(reference, parts)
                found = found or self._first_wrong(self.actual, parts)
            if found and not self.ties:
                break
        if found and self.ties:
            with noting_failure(self.notes, "rule out a near-tie"):
                found = self._after_near_ties(found)
        if found and is_inexact(self.dtype):
            found = _with_remark(found, self._quantisation_remark())
        return found

    def _first_wrong(self, actual: Parts, parts: Iterable[int]) -> Excess | None:
        for part in parts:
            tolerance = Tolerance(self.dtype, self.ulps, self._noise.get(part, Noise()))
            verdict = tolerance.judge(actual[part], self._expected[part])
            if verdict.status != "equal":
                self.loosest = max(self.loosest, tolerance.limit(actual[part].dtype))
            if verdict.status == "inconclusive":
                self.inconclusive = verdict.text
            if verdict.wrong:
                return Excess(part, verdict.row, verdict.text)
        return None

    def _measure_noise(self, reference: Reference, parts: range) -> None:
        """Perturb every layer of the reference by one ULP, with its top-k choices replayed."""
        choices: list[Choice] = []
        with noting_failure(self.notes, "record the top-k choices"), OpRecorder() as recorder:
            reference.run(None)
            choices = recorder.choices
        perturbed_choices = []
        samples: dict[int, list[Distance]] = {part: [] for part in parts}
        for seed in range(NOISE_RUNS):
            with noting_failure(self.notes, "measure the noise"):  # then nothing is excused
                with OpRecorder(replaying(choices)) as recorder, PerturbLayers(self.dtype, seed):
                    outputs = reference.run(seed)
                perturbed_choices.append(recorder.choices)
                for part, output in zip(parts, outputs, strict=True):
                    samples[part].append(distance(output, self._expected[part], self.dtype))
        self._noise |= {part: Noise.of(samples[part]) for part in parts}
        self.ties.add(choices, perturbed_choices)

    def _after_near_ties(self, found: Excess) -> Excess | None:
        """Judge again, with the near-ties falling as they did in the reference."""
        with OpRecorder() as recorder:
            watched = self.rerun()
        if not recorder.choices:
            unseen = "a near-tie is not ruled out, since its choices could not be watched"
            return _with_remark(found, unseen)
        if not self._first_wrong(watched, [found.part]):  # as with a bug in compiled code
            return found
        with OpRecorder(self.ties.follow):
            followed = self.rerun()
        remaining = self._first_wrong(followed, self._noise)
        if not remaining and self.ties.followed:
            self.notes.append(f"{counted(self.ties.followed, 'near-tie')} fell the other way")
            return None
        found = remaining or found
        if not self.ties.refused:
            return found
        flips = counted(self.ties.refused, "choice")
        return _with_remark(found, f"{flips} fell the other way, by more than a near-tie")

    def _quantisation_remark(self) -> str:
        """Run without any rounding to a narrower format, and say whether that was the cause."""
        mode, fixed = Unquantised(self.dtype), None
        with noting_failure(self.notes, "run without quantisation"):
            with mode:
                outputs = self.rerun()
            fixed = not self._first_wrong(outputs, range(len(self._expected)))
        if not mode.formats:
            return ""
        rounds = f"it rounds values to {' and '.join(mode.formats)}"
        rounds += ", as a quantised cache or an upcast result does"
        if fixed:
            return f"{rounds}, and without that the error is gone: pass dtype= if it is meant"
        if fixed is None or not mode.complete:
            return f"{rounds}; that could not be switched off, to see whether it is the cause"
        return f"{rounds}, but the error remains without that"


def _with_remark(excess: Excess, remark: str) -> Excess:
    return excess._replace(text=f"{excess.text}; {remark}") if remark else excess
