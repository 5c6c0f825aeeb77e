"""Decide whether rounding explains the difference between a function and its reference.

A fixed allowance settles most cases. Beyond it, experiments decide: a trained model has tokens at
which it magnifies rounding a hundred times, and a router has near-ties.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor

from helpers.numerics.distances import Distance, distance
from helpers.numerics.noise import PerturbLayers
from helpers.numerics.tensors import is_inexact
from helpers.numerics.ties import Choice, OpRecorder, Ties, replaying
from helpers.numerics.tolerance import Noise, Tolerance
from helpers.numerics.working_dtype import Unquantised
from helpers.runtime.text import counted

# Token ids cannot be perturb, so they start from fixed allowances, in steps of the dtype.
ID_STEPS = {"layout": 5, "inaccurate": 12}
JITTERS = 3
FEW_TIES = 2  # this many near-ties need no other sign of rounding
LEAST_NOISE = 0.02
QUANTISED = 0.3  # the largest error that a quantiser is offered as the cause of, without proof

Parts = list[Shaped[Tensor, "rows ..."]]


class Reference(NamedTuple):
    """Right outputs, and the call that made them. Given a seed, it nudges any float input."""

    outputs: Parts
    run: Callable[[int | None], Parts]


class Excess(NamedTuple):
    """The first part that rounding does not explain, counted through all the references."""

    part: int
    row: int
    text: str


class Judge:
    """Holds a function's outputs against references.

    Args:
        actual: A part for each output of each reference, of the same shape.
        again: Makes them again. It is called only if they exceed the allowance.
        steps: The allowance that needs no experiment.

    Attributes:
        notes: What the experiments found that the verdict rests on.
        loosest: The largest error of a whole part that rounding would have explained.
    """

    def __init__(
        self, actual: Parts, again: Callable[[], Parts], dtype: torch.dtype, steps: float
    ) -> None:
        self.actual, self.again, self.dtype, self.steps = actual, again, dtype, steps
        self.ties = Ties(dtype)
        self.notes: list[str] = []
        self.loosest = 0.0
        self._expected: Parts = []
        self._effects: dict[int, list[Distance]] = {}
        self._measured: list[int] = []

    def first_excess(self, references: Sequence[Reference]) -> Excess | None:
        found = None
        for reference in references:
            parts = range(len(self._expected), len(self._expected) + len(reference.outputs))
            self._expected += reference.outputs
            if self._first(self.actual, parts):
                if is_inexact(self.dtype):
                    self._measure(reference, parts)
                found = found or self._first(self.actual, parts)
            if found and not self.ties:
                break
        if found and self.ties:
            found = self._after_ties(found)
        if found and is_inexact(self.dtype):
            found = found._replace(text=found.text + self._quantisation(found))
        return found

    def _first(self, actual: Parts, parts: Sequence[int]) -> Excess | None:
        return next(filter(None, (self._excess(actual[part], part) for part in parts)), None)

    def _excess(self, actual: Tensor, part: int) -> Excess | None:
        tolerance = Tolerance(self.dtype, self.steps, Noise.of(self._effects.get(part, ())))
        verdict = tolerance.judge(actual, self._expected[part])
        if verdict.status != "equal":
            self.loosest = max(self.loosest, tolerance.limit(actual.dtype))
        return Excess(part, verdict.row, verdict.text) if verdict.wrong else None

    def _measure(self, reference: Reference, parts: range) -> None:
        """Move every layer of the reference by one step, with its choices held as they were."""
        self._measured += parts
        clean: list[Choice] = []
        moved = []
        with suppress(Exception), OpRecorder() as watch:
            reference.run(None)
            clean = watch.choices
        for seed in range(JITTERS):
            with suppress(Exception):  # then nothing is excused
                with OpRecorder(replaying(clean)) as watch, PerturbLayers(self.dtype, seed):
                    outputs = reference.run(seed)
                moved.append(watch.choices)
                for part, output in zip(parts, outputs, strict=True):
                    effect = distance(output, self._expected[part], self.dtype)
                    self._effects.setdefault(part, []).append(effect)
        self.ties.add(clean, moved)

    def _after_ties(self, found: Excess) -> Excess | None:
        """Judge again, with the near-ties falling as they did in the reference."""
        try:
            with OpRecorder() as watch:
                repeated = self.again()
            if not watch.choices or not self._excess(repeated[found.part], found.part):
                unseen = "; a near-tie is not ruled out, since its choices could not be watched"
                return found._replace(text=found.text + unseen * (not watch.choices))
            with OpRecorder(self.ties.follow):
                followed = self.again()
        except Exception:
            return found
        left = self._first(followed, self._measured)
        if not left and self._rounding_tipped_them(followed):
            self.notes.append(f"{counted(self.ties.followed, 'near-tie')} fell the other way")
            return None
        left = left or found
        if count := self.ties.refused or (0 if left is not found else self.ties.followed):
            why = f"; {counted(count, 'choice')} fell the other way, by more than a near-tie"
            return left._replace(text=left.text + why)
        return left

    def _rounding_tipped_them(self, actual: Parts) -> bool:
        """Rounding that tips many choices also shows in the outputs. A wrong bias does not."""
        shares = [
            float(distance(actual[part], self._expected[part]).rows.max()) / whole
            for part, effects in self._effects.items()
            if (whole := Noise.of(effects).whole)
        ]
        noise = max(LEAST_NOISE, 8 * max(shares, default=1.0))
        return self.ties.followed <= FEW_TIES or self.ties.widest <= noise

    def _quantisation(self, found: Excess) -> str:
        """Run without any rounding to a narrower format, and say whether that was the cause."""
        mode, cured = Unquantised(self.dtype), None
        with suppress(Exception):
            with mode:
                outputs = self.again()
            cured = not self._first(outputs, range(len(self._expected)))
        if not mode.seen or found.text.startswith("shape"):
            return ""
        rounds = f"; it rounds values to {' and '.join(mode.seen)}"
        rounds += ", as a quantised cache or an upcast result does"
        if cured:
            return f"{rounds}, and without that the error is gone: pass dtype= if it is meant"
        if cured is False and mode.complete:
            return f"{rounds}, but the error remains without that"
        small = distance(self.actual[found.part], self._expected[found.part]).whole <= QUANTISED
        return f"{rounds}, which may explain the error: pass dtype= if it is meant" * small
