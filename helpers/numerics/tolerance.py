"""How large a difference rounding can explain."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from jaxtyping import Float, Float64, Shaped
from torch import Tensor

from helpers.numerics.comparison import PIECE
from helpers.numerics.conversion import as_tensor
from helpers.numerics.distances import ONE_ROW as ONE_ROW
from helpers.numerics.distances import as_rows, distance

ACCUMULATOR_STEPS = 256  # long sums run in float32 at least, and add this many of its steps
NO_EXPERIMENT = 8  # `ONE_ROW`, for a tool that cannot measure which rows magnify rounding


def allowance(dtype: torch.dtype, steps: float) -> float:
    """The relative error of `steps` roundings to `dtype`, plus what long sums add."""
    if not is_inexact(dtype):
        return 0.0
    eps = torch.finfo(dtype).eps
    return steps * eps + ACCUMULATOR_STEPS * min(eps, torch.finfo(torch.float32).eps)


def storage_allowance(*dtypes: torch.dtype) -> float:
    """Nothing computes in FP8, so a result in it has been rounded to it once: half a step."""
    return max((torch.finfo(dtype).eps / 2 for dtype in dtypes if is_fp8(dtype)), default=0.0)


def require_float_dtype(dtype: torch.dtype | None) -> None:
    """Raise ValueError unless a tool's `dtype=` is None or a floating-point dtype."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a floating-point torch dtype, not {dtype!r}")


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    """The real dtype with the largest steps. Without any floating-point dtype, it is float64."""
    floats = [dtype.to_real() for dtype in dtypes if dtype and is_inexact(dtype)]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def row_errors(
    actual: Shaped[Tensor, "rows ..."], expected: Shaped[Tensor, "rows ..."]
) -> Float64[Tensor, " rows"]:
    """Each row's relative error, as `Distance.rows` defines it."""
    return distance(actual, expected).rows


def relative_error(
    actual: Shaped[Tensor, "rows ..."], expected: Shaped[Tensor, "rows ..."]
) -> float:
    """One number to hold against an allowance, in which no row and no value can hide."""
    return distance(actual, expected).worst()


class Gap(NamedTuple):
    """How far a result is from the expected one, where no experiment can be run on either.

    Attributes:
        error: The number to hold against a tolerance.
        where: Which part of the result gave that number, in words.
    """

    error: float
    where: str


def gap_between(actual: Shaped[Tensor, "*shape"], expected: Shaped[Tensor, "*shape"]) -> Gap:
    """The error of the whole, or a share of that of the worst row or value if that is larger."""
    found = distance(as_rows(actual), as_rows(expected))
    error = found.worst(NO_EXPERIMENT)
    if error == found.whole:
        return Gap(error, f"relative error {error:.2g}")
    row = int(found.local.argmax())
    part = "a value in row" if found.values[row] > found.rows[row] else "row"
    return Gap(error, f"relative error {float(found.local[row]):.2g} in {part} {row}")


def nans_in(values: Shaped[Tensor, "..."]) -> int:
    """How many values are NaN. Two NaNs match, but say nothing about what they stand in for."""
    if not is_inexact(values.dtype):
        return 0
    pieces = values.reshape(-1).split(PIECE)
    return sum(
        int((piece.float() if piece.itemsize == 1 else piece).isnan().sum()) for piece in pieces
    )


def is_mostly_nonfinite(values: Shaped[Tensor, "..."]) -> bool:
    """Return whether NaN and +inf are at least as many as the finite values. -inf may be a mask."""
    if not is_inexact(values.dtype):
        return False
    broken = finite = 0
    for piece in as_tensor(values).reshape(-1).split(PIECE):
        wide = piece.float() if piece.itemsize == 1 else piece
        broken += int((wide.isnan() | wide.isposinf()).sum())
        finite += int(wide.isfinite().sum())
    return broken >= max(finite, 1)


def first_bad_row(values: Shaped[Tensor, "rows ..."]) -> int | None:
    """The first row with a NaN or an infinity. Minus infinity beside finite values is a mask."""
    if not (is_inexact(values.dtype) and values.numel()):
        return None
    rows = as_tensor(values).reshape(len(values), -1)
    top = (rows.float() if rows.itemsize == 1 else rows).amax(1)
    bad = ~top.isfinite() if rows.shape[1] > 1 or not top.isfinite().any() else ~(top < math.inf)
    return int(bad.byte().argmax()) if bad.any() else None


def nudged(
    values: Float[Tensor, "*shape"],
    dtype: torch.dtype,
    seed: int,
    steps: float = 1,
    evenly: bool = True,
) -> Tensor:
    """`values`, each moved up or down at random by `steps` steps of `dtype`, or by about that."""
    eps = max(torch.finfo(dtype).eps, torch.finfo(values.dtype).eps)
    generator = torch.Generator().manual_seed(seed)
    if evenly:
        signs = torch.randint(2, values.shape, generator=generator) * 2 - 1
    else:  # so that two equal values part
        signs = torch.randn(values.shape, generator=generator)
    wide = values.to(torch.complex128 if values.is_complex() else torch.float64)
    moved = wide * (1 + 0.75 * steps * eps * signs.to(values.device).double())
    if not values.is_complex():  # or finfo.min would become minus infinity
        moved = moved.where(moved.abs() <= torch.finfo(values.dtype).max, wide)
    return moved.to(values.dtype)
