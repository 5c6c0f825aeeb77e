"""Decide whether rounding explains the difference between a function and its reference.

A fixed allowance settles most cases. Beyond it, experiments decide: a trained model has tokens at
which it magnifies rounding a hundred times, and a router has near-ties.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from jaxtyping import Float64, Shaped
from torch import Tensor

from helpers.numerics.comparison import compare
from helpers.numerics.distances import ONE_ROW, Distance, distance
from helpers.numerics.report import counted
from helpers.numerics.rounding.choices import Choice, Ties, holding
from helpers.numerics.rounding.jitter import Jitter
from helpers.numerics.rounding.precision import Unquantised
from helpers.numerics.rounding.watching import Watch
from helpers.numerics.tolerance import allowance, is_inexact, storage_allowance

# Token ids cannot be nudged, so they start from fixed allowances, in steps of the dtype.
ID_STEPS = {"layout": 5, "inaccurate": 12}
WHOLE_GROWTH = 3  # an output may be off by this many times the effect of one step
TOKEN_GROWTH = 8  # and one token, whose error scatters more, by this many
JITTERS = 3
FEW_TIES = 2  # this many near-ties need no other sign of rounding
LEAST_NOISE = 0.02
QUANTISED = 0.3  # the largest error that a quantiser is offered as the cause of, without proof
BLIND = 0.5  # where rounding explains this much, a pass says nothing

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


class _Effect(NamedTuple):
    """The most that one step in every layer does to a part: in all, and to each row."""

    whole: float
    rows: Float64[Tensor, " rows"]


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
        self._effects: dict[int, _Effect] = {}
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
        expected = self._expected[part]
        if actual.shape != expected.shape:
            return Excess(part, 0, f"shape {list(actual.shape)}, not {list(expected.shape)}")
        if compare(actual, expected).equal:
            return None
        found = distance(actual, expected, self.dtype)
        limit = self._limit(actual, part)
        by_row = torch.full_like(found.rows, ONE_ROW * limit)
        if effect := self._effects.get(part):
            by_row = by_row.maximum(TOKEN_GROWTH * effect.rows)
            limit = max(limit, allowance(self.dtype, 1) + WHOLE_GROWTH * effect.whole)
        self.loosest = max(self.loosest, limit)
        if (beyond := found.local > by_row).any() and found.whole <= limit:
            row = int(beyond.byte().argmax())
            return Excess(part, row, self._said(found, row, float(by_row[row])))
        if found.whole <= limit:
            return None
        row = int((found.local >= min(limit, float(found.local.max()))).byte().argmax())
        return Excess(part, row, self._said(found, None, limit))

    def _limit(self, actual: Tensor, part: int) -> float:
        if not is_inexact(actual.dtype):
            return 0.0
        stored = storage_allowance(actual.dtype, self._expected[part].dtype)
        return allowance(self.dtype, self.steps) + stored

    def _said(self, found: Distance, row: int | None, limit: float) -> str:
        error = found.whole if row is None else float(found.local[row])
        one = "" if row is None else " in one value" if error > found.rows[row] else " in one row"
        return f"relative error {error:.2g}{one}, where {self.dtype} explains {limit:.2g}"

    def _measure(self, reference: Reference, parts: range) -> None:
        """Move every layer of the reference by one step, with its choices held as they were."""
        self._measured += parts
        clean: list[Choice] = []
        moved = []
        with suppress(Exception), Watch() as watch:
            reference.run(None)
            clean = watch.choices
        for seed in range(JITTERS):
            with suppress(Exception):  # then nothing is excused
                with Watch(holding(clean)) as watch, Jitter(self.dtype, seed):
                    outputs = reference.run(seed)
                moved.append(watch.choices)
                for part, output in zip(parts, outputs, strict=True):
                    self._add_effect(part, output)
        self.ties.add(clean, moved)

    def _add_effect(self, part: int, moved: Tensor) -> None:
        effect = distance(moved, self._expected[part], self.dtype)
        if math.isfinite(effect.worst()) and is_inexact(moved.dtype):
            whole, rows = self._effects.get(part) or (0.0, effect.local)
            self._effects[part] = _Effect(max(whole, effect.whole), rows.maximum(effect.local))

    def _after_ties(self, found: Excess) -> Excess | None:
        """Judge again, with the near-ties falling as they did in the reference."""
        try:
            with Watch() as watch:
                repeated = self.again()
            if not watch.choices or not self._excess(repeated[found.part], found.part):
                unseen = "; a near-tie is not ruled out, since its choices could not be watched"
                return found._replace(text=found.text + unseen * (not watch.choices))
            with Watch(self.ties.follow):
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
            float(distance(actual[part], self._expected[part]).rows.max()) / effect.whole
            for part, effect in self._effects.items()
            if effect.whole
        ]
        noise = max(LEAST_NOISE, TOKEN_GROWTH * max(shares, default=1.0))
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
