"""The one rule that decides whether rounding explains a difference.

A relative error may be one ULP plus three times the measured noise. A tool chooses only how many
ULPs pass before any noise is measured, and how it measures the noise.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float64, Shaped
from torch import Tensor

from helpers.numerics.distances import ONE_ROW, Distance, distance
from helpers.numerics.tensors import bitwise_equal, dtype_name, is_fp8, is_inexact

NOISE_FACTOR = 3
SCALE_ULPS = 3  # rounded constants scale a whole tensor, each by up to half a ULP
ACCUMULATOR_ULPS = 256  # long sums run in float32 at least, and add this many of its ULPs
BLIND = 0.5  # where rounding explains this much, a pass says nothing
NO_EXPERIMENT = 8  # `ONE_ROW`, for a tool that cannot measure which rows magnify rounding


def allowance(dtype: torch.dtype, ulps: float) -> float:
    """Return the relative error of so many ULPs of `dtype`, plus what long sums add."""
    if not is_inexact(dtype):
        return 0.0
    eps = torch.finfo(dtype).eps
    return ulps * eps + ACCUMULATOR_ULPS * min(eps, torch.finfo(torch.float32).eps)


def storage_allowance(*dtypes: torch.dtype) -> float:
    """Return half a ULP if a result is stored in FP8, in which nothing computes. Otherwise 0."""
    return max((torch.finfo(dtype).eps / 2 for dtype in dtypes if is_fp8(dtype)), default=0.0)


class Noise(NamedTuple):
    """How far rounding alone moves one tensor of the trusted side, in each part of a `Distance`.

    The default is no noise. `rows` may have one entry for all.
    """

    whole: float = 0.0
    rows: Float64[Tensor, " #rows"] = torch.zeros(1, dtype=torch.float64, device="cpu")
    scale: float = 0.0

    @classmethod
    def of(cls, samples: Iterable[Distance]) -> "Noise":
        """Return the largest of some samples. One that is not finite measures nothing."""
        noise = cls()
        for one in samples:
            if math.isfinite(one.worst()):
                rows = noise.rows.maximum(one.local)
                noise = cls(max(noise.whole, one.whole), rows, max(noise.scale, one.scale))
        return noise

    def pooled(self) -> "Noise":
        """Return the noise for few samples, in which any one row may be small by luck."""
        least = max([self.whole, *(self.rows / ONE_ROW).tolist()])
        return self._replace(rows=self.rows.clamp(min=least))


class Verdict(NamedTuple):
    """What a `Tolerance` says of one tensor.

    Attributes:
        error: The relative error that decided, or for a pass that of the whole.
        limit: What rounding explains of that error.
        row: The first row that is wrong.
        text: The two in words, unless the tensor passes.
    """

    status: Literal["equal", "rounding", "wrong", "inconclusive"]
    error: float = 0.0
    limit: float = 0.0
    row: int = 0
    text: str = ""

    @property
    def wrong(self) -> bool:
        return self.status == "wrong"


@dataclass(frozen=True)
class Tolerance:
    """What rounding explains in one tensor.

    Attributes:
        dtype: The precision that it was computed in.
        ulps: What passes whatever the noise is.
        row_slack: How many times worse one row or one value may be.
        fixed: A relative error that the user has chosen, in place of the formula.
    """

    dtype: torch.dtype
    ulps: float = 1
    noise: Noise = Noise()  # noqa: RUF009
    row_slack: float = ONE_ROW
    fixed: float | None = None

    @classmethod
    def chosen(cls, error: float) -> "Tolerance":
        """Return the tolerance of a user who allows this relative error."""
        return cls(torch.float64, row_slack=NO_EXPERIMENT, fixed=error)

    def limit(self, *stored: torch.dtype) -> float:
        """Return the relative error that the whole may have, if it is stored in these dtypes."""
        return self._limit(self.ulps, self.noise.whole, stored)

    def judge(
        self, actual: Shaped[Tensor, "rows ..."], expected: Shaped[Tensor, "rows ..."]
    ) -> Verdict:
        """Compare two tensors, with rows on their first axis. Integers must be equal."""
        if actual.shape != expected.shape or actual.is_complex() != expected.is_complex():
            text = f"shape {_shape(actual)}, not {_shape(expected)}"
            return Verdict("wrong", math.inf, text=text)
        if bitwise_equal(actual, expected):
            return Verdict("equal")
        return self.judge_distance(
            distance(actual, expected, self.dtype), actual.dtype, expected.dtype
        )

    def judge_distance(self, found: Distance, *stored: torch.dtype) -> Verdict:
        """Judge the distance between two tensors that are stored in these dtypes."""
        if not found.worst():
            return Verdict("equal")
        limit = self.limit(*stored)
        if found.whole > limit:
            row = int((found.local >= min(limit, float(found.local.max()))).byte().argmax())
            return self._wrong(f"relative error {found.whole:.2g}", found.whole, limit, row)
        least = self._limit(self.ulps, 0.0, stored)
        noisy = self._limit(1, 0.0, stored) + NOISE_FACTOR * self.noise.rows * bool(least)
        row_limits = (self.row_slack * noisy.clamp(min=least)).expand_as(found.rows)
        if (beyond := found.local > row_limits).any():
            row = int(beyond.byte().argmax())
            part = f"a value in row {row}" if found.values[row] > found.rows[row] else f"row {row}"
            error, most = float(found.local[row]), float(row_limits[row])
            return self._wrong(f"relative error {error:.2g} in {part}", error, most, row)
        if self.fixed is not None:
            return Verdict("rounding", found.whole, limit)
        if found.scale > (most := self._limit(SCALE_ULPS, self.noise.scale, stored)):
            row = int((found.rows >= min(most, float(found.rows.max()))).byte().argmax())
            return self._wrong(f"a scale that is off by {found.scale:.2g}", found.scale, most, row)
        if limit >= BLIND:
            text = f"{dtype_name(self.dtype)} explains a relative error of {limit:.2g} here"
            return Verdict("inconclusive", found.whole, limit, text=text)
        return Verdict("rounding", found.whole, limit)

    def _limit(self, ulps: float, noise: float, stored: tuple[torch.dtype, ...]) -> float:
        if self.fixed is not None:
            return self.fixed
        if stored and not any(map(is_inexact, stored)):
            return 0.0
        measured = allowance(self.dtype, 1) + NOISE_FACTOR * noise
        return max(allowance(self.dtype, ulps), measured) + storage_allowance(*stored)

    def _wrong(self, what: str, error: float, limit: float, row: int) -> Verdict:
        why = f"{dtype_name(self.dtype)} explains" if self.fixed is None else "the tolerance is"
        return Verdict("wrong", error, limit, row, f"{what}, where {why} {limit:.2g}")


def _shape(values: Tensor) -> list[int | str]:
    return [*values.shape, "complex"] if values.is_complex() else [*values.shape]
