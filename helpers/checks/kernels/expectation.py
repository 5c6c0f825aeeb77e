"""What a kernel should give for one case, and how far from that rounding can take it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import torch
from jaxtyping import Float64
from torch import Tensor

from helpers.checks.kernels.case import Case
from helpers.checks.kernels.one_call import AFTER, GRADIENT, Function, Result
from helpers.checks.kernels.reference_runs import (
    narrow_and_exact,
    on_tensor_cores,
    overflows,
    pushed,
    with_incoming,
)
from helpers.numerics.comparison import Comparison, compare
from helpers.numerics.distances import ONE_ROW, Distance, as_rows, distance
from helpers.numerics.tensors import coarsest, dtype_name, is_fp8, is_inexact, nans_in
from helpers.numerics.tolerance import BLIND, allowance, storage_allowance

WHOLE_GROWTH, TOKEN_GROWTH = 3, 8
PUSHES = 12  # each tips a tie half the time
NOISE = 1e-12  # a part this much smaller than its inputs has cancelled to zero
LEFT_OVER = 1e-3  # and a kernel may leave this much of them, or else one step


class Limit(NamedTuple):
    """The relative error that rounding explains in one part: in all, and in each row."""

    dtype: torch.dtype
    whole: float
    rows: Float64[Tensor, " rows"]


class Miss(NamedTuple):
    """A part that is further off than rounding explains."""

    part: str
    text: str
    difference: Comparison | None


class Expectation:
    """The reference's results in float64, with tolerances measured from its narrower runs.

    Attributes:
        case: The case, with an incoming gradient for each output that has one.
        truth: Each part that a kernel is held to.
        overwritten: The tensors that the reference itself changes.
        holds_weights: Whether it has trainable tensors that are not among its arguments.
        dtypes: Those of its outputs, in the case's own dtypes.
        in_own_dtypes: False if the reference ran in float64 only.
        in_float64: False if the reference ran in the case's own dtypes only.
    """

    def __init__(self, reference: Function, case: Case, stated: torch.dtype | None) -> None:
        self._reference, self._stated = reference, stated
        self.case = case if case.incoming or not case.trained else with_incoming(reference, case)
        narrow, exact = narrow_and_exact(reference, self.case)
        self.in_float64, self._narrow = exact is not narrow, narrow.parts if narrow else {}
        self.overwritten, self.outputs = set(exact.overwritten), exact.outputs
        self.holds_weights = (narrow or exact).holds_weights
        self.in_own_dtypes, self.dtypes = narrow is not None, narrow.dtypes if narrow else {}
        unchanged = {name + AFTER for name in case.inputs if name not in self.overwritten}
        self.truth = {part: x for part, x in exact.parts.items() if part not in unchanged}
        for name in case.trained if self.case.incoming else ():
            self.truth.setdefault(GRADIENT + name, torch.zeros_like(case.inputs[name]))
        self._rounded: dict[torch.dtype, Mapping[str, Tensor]] = {}
        self._pushed = cache(partial(pushed, reference, self.case))
        self._cancels = cache(self._is_zero)
        self._limits: dict[tuple[str, torch.dtype], Limit] = {}

    def misses(self, result: Result, other: Result | None = None) -> Iterator[Miss]:
        """The parts that are wrong. With `other`, only those that also differ from its parts."""
        for part, right in self.truth.items():
            miss = self._miss(part, result, right)
            if miss and other is not None and self._miss(part, other, right):
                theirs = other.parts.get(part, torch.zeros_like(right))
                miss = self._miss(part, result, theirs) if part in result.parts else None
            if miss:
                yield miss

    def judged(self, result: Result) -> dict[str, float]:
        """The tolerance of each part in which a wrong value would have shown."""
        limits = {
            part: 0.0 if self._cancels(part) else self._limit(part, result.parts[part].dtype).whole
            for part, right in self.truth.items()
            if part in result.parts and nans_in(right) < right.numel()
        }
        return {part: limit for part, limit in limits.items() if limit < BLIND}

    def _miss(self, part: str, result: Result, right: Tensor) -> Miss | None:
        if (actual := result.parts.get(part)) is None:
            missing = f"{part} is missing, where the reference gives one"
            return Miss(part, missing, None) if right.any() else None
        if actual.shape != right.shape or actual.is_complex() != right.is_complex():
            shapes = (f"{dtype_name(x.dtype)}{list(x.shape)}" for x in (actual, right))
            return Miss(part, f"{part} is {' where the reference has '.join(shapes)}", None)
        actual = actual.to(right.device)
        difference = compare(actual, right)
        if difference.equal or not (text := self._excess(part, actual, right)):
            return None
        return Miss(part, f"{part} {text}", difference)

    def _excess(self, part: str, actual: Tensor, right: Tensor) -> str | None:
        if not is_inexact(right.dtype):
            wrong = self._wrong_whole_numbers(part, actual, right)
            return f"is wrong in {wrong:,} of {right.numel():,} whole numbers" if wrong else None
        if part.endswith(AFTER) and (share := self._share_of_the_change(part, actual, right)):
            return f"is off by {share:.2g} times the change that it should have had"
        limit = self._limit(part, actual.dtype)
        if self._cancels(part):
            left = compare(actual, right).max_abs
            small = left <= max(LEFT_OVER, allowance(limit.dtype, 1)) * self._usual_size(part)
            return None if small else f"is off by {left:.2g}, where it should be zero"
        found = _distance(actual, right, limit.dtype)
        name = dtype_name(limit.dtype)
        if found.whole == math.inf and right.any():
            return "is not finite" if right.isfinite().all() else "has other NaNs or infinities"
        if found.whole > limit.whole:
            return f"is off by {found.whole:.2g}, where {name} explains {limit.whole:.2g}"
        if (beyond := found.local > limit.rows).any():
            row = int(beyond.byte().argmax())
            error, most = float(found.local[row]), float(limit.rows[row])
            return f"is off by {error:.2g} in row {row}, where {name} explains {most:.2g}"
        return None

    def _wrong_whole_numbers(self, part: str, actual: Tensor, right: Tensor) -> int:
        """At a tie, or on a boundary, any value that a small push gives is right."""
        wrong = (actual != right) & (actual != self._narrow.get(part, right))
        with suppress(Exception):
            for seed in range(PUSHES):
                if wrong.any():
                    wrong &= actual != self._pushed(seed)[part]
        return int(wrong.sum())

    def _share_of_the_change(self, part: str, actual: Tensor, right: Tensor) -> float | None:
        """A small update in place is no error of the whole tensor, even if it is left out."""
        before = self.case.inputs[part.removesuffix(AFTER)]
        narrow = self._narrow.get(part, right.to(actual.dtype))
        error, change, usual = (compare(x, right).rel_l2 for x in (actual, before, narrow))
        wrong = 0 < change < BLIND and math.inf > error > max(change / 2, WHOLE_GROWTH * usual)
        return error / change if wrong else None

    def _limit(self, part: str, stored: torch.dtype) -> Limit:
        if (part, stored) not in self._limits:
            right, dtype = self.truth[part], self._precision(part, stored)
            least = allowance(dtype, 1) + storage_allowance(stored)
            runs = [self._narrow.get(part), self._on_tensor_cores(dtype).get(part)]
            errors = [
                _distance(x, right, dtype) for x in runs if x is not None and x.shape == right.shape
            ]
            sane = [error for error in errors if WHOLE_GROWTH * error.whole < BLIND]
            if len(sane) < len(errors) and overflows(self._reference, self.case):
                errors = sane  # an overflow is no measure of rounding
            errors = [error for error in errors if math.isfinite(error.whole)]
            whole = least + WHOLE_GROWTH * max((error.whole for error in errors), default=0.0)
            rows = torch.full((len(as_rows(right)),), ONE_ROW * whole, dtype=torch.float64)
            for error in errors:
                # One row's error is one draw, and may be small by luck. The worst row's is not.
                rows = rows.maximum(TOKEN_GROWTH * error.local)
                rows = rows.clamp(min=WHOLE_GROWTH * max(error.local.tolist(), default=0.0))
            self._limits[part, stored] = Limit(dtype, whole * is_inexact(right.dtype), rows)
        return self._limits[part, stored]

    def _precision(self, part: str, stored: torch.dtype) -> torch.dtype:
        """The inputs' or the reference's. The kernel's own counts only where those say nothing."""
        given = [x.dtype for x in self.case.inputs.values() if is_inexact(x.dtype)]
        made = [part, *self.outputs] if part.startswith(GRADIENT) else [part]
        dtypes = [*given, *(self._narrow[name].dtype for name in made if name in self._narrow)]
        dtypes += [stored] if not given or any(map(is_fp8, given)) else []
        return coarsest([self._stated, *(dtype for dtype in dtypes if not is_fp8(dtype))])

    def _is_zero(self, part: str) -> bool:
        """Zeros, of which float64 may leave some noise, have no relative error."""
        right = self.truth[part]
        if not (is_inexact(right.dtype) and right.numel()) or is_fp8(right.dtype):
            return False
        return float(right.abs().max()) <= NOISE * self._usual_size(part)

    def _usual_size(self, part: str) -> float:
        """How large the values are that went into a part."""
        given = self.case.tensors if part.startswith(GRADIENT) else self.case.inputs
        floats = [x for x in given.values() if x.is_floating_point() and x.numel()]
        return max((float(x.float().abs().nan_to_num(0, 0).median()) for x in floats), default=0.0)

    def _on_tensor_cores(self, dtype: torch.dtype) -> Mapping[str, Tensor]:
        if dtype not in self._rounded:
            self._rounded[dtype] = {}
            with suppress(Exception):  # then the tolerance is only tighter
                self._rounded[dtype] = on_tensor_cores(
                    self._reference, self.case, dtype, self._stated
                )
        return self._rounded[dtype]


def _distance(actual: Tensor, right: Tensor, dtype: torch.dtype) -> Distance:
    """A value that is too large for the kernel's dtype is rightly infinite there."""
    if actual.is_floating_point() and right.is_floating_point() and not is_fp8(actual.dtype):
        right = right.double()
        right = right.where(right.to(actual.dtype).isfinite() | actual.isfinite(), right * math.inf)
    return distance(as_rows(actual), as_rows(right), dtype)
