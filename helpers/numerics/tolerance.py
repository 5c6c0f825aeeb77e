"""How large a difference rounding can explain."""

import math

import torch
from jaxtyping import Float, Float64, Shaped
from torch import Tensor

from helpers.numerics.comparison import compare

ONE_ROW = 2.5  # a single row may be this many times worse than the tensor as a whole
ACCUMULATOR_STEPS = 256  # long sums run in float32 at least, and add this many of its steps


def allowance(dtype: torch.dtype, steps: float) -> float:
    """The relative error of `steps` roundings to `dtype`, plus what long sums add."""
    if not dtype.is_floating_point:
        return 0.0
    eps = torch.finfo(dtype).eps
    return steps * eps + ACCUMULATOR_STEPS * min(eps, torch.finfo(torch.float32).eps)


def row_errors(
    actual: Shaped[Tensor, "rows ..."], expected: Shaped[Tensor, "rows ..."]
) -> Float64[Tensor, " rows"]:
    """Each row's relative error. An unmatched NaN or infinity makes it infinite.

    A row that is shorter than the median row is measured against the median. Otherwise a value
    that happens to cancel to almost zero would look badly wrong.
    """
    if expected.numel() == 0:
        return torch.zeros(len(expected), dtype=torch.float64)
    a = actual.double().reshape(len(actual), -1)
    e = expected.to(a.device).double().reshape(a.shape)
    same = (a == e) | (a.isnan() & e.isnan())
    gaps = (a - e).nan_to_num(math.inf, math.inf, -math.inf).where(~same, 0.0).norm(dim=1)
    sizes = e.nan_to_num(0.0, 0.0, 0.0).norm(dim=1)
    typical = sizes[sizes > 0].median() if sizes.any() else sizes[0]
    return (gaps / sizes.clamp(min=typical)).where(gaps > 0, 0.0).cpu()


def relative_error(
    actual: Shaped[Tensor, "rows ..."], expected: Shaped[Tensor, "rows ..."]
) -> float:
    """One number to hold against an allowance, which a single bad row cannot hide in."""
    whole = compare(actual, expected).rel_l2
    return max(whole, float(row_errors(actual, expected).max()) / ONE_ROW) if whole else 0.0


def nudged(values: Float[Tensor, "*shape"], dtype: torch.dtype, seed: int) -> Tensor:
    """`values`, each moved up or down at random by about one step of `dtype`."""
    eps = max(torch.finfo(dtype).eps, torch.finfo(values.dtype).eps)
    signs = torch.randint(2, values.shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return (values.double() * (1 + 0.75 * eps * signs.to(values.device).double())).to(values.dtype)
