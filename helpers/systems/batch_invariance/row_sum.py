"""A sum in fixed point. Integers add exactly, so neither the order nor any zeros change a bit."""

import torch
import triton
import triton.language as tl
from jaxtyping import Float, Float64
from torch import Tensor

TILE = 4096  # values that a program loads at once


def row_sum(x: Float[Tensor, "*rows width"]) -> Float64[Tensor, "*rows"]:
    """Return `x.sum(-1)` in float64, with no gradient.

    Each term is truncated 59 bits below the leading bit of its row's largest.
    """
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if not rows.numel():
        return x.new_zeros(x.shape[:-1], dtype=torch.float64)
    return (sum_in_triton if x.is_cuda else sum_in_pytorch)(rows).view(x.shape[:-1])


def sum_in_pytorch(rows: Float[Tensor, "rows width"]) -> Float64[Tensor, " rows"]:
    """Return the kernel's result without Triton, which a GPU process cannot run on a CPU tensor."""
    rows = rows.double()
    finite = rows.isfinite()
    terms = rows.where(finite, 0.0)
    exponent = (terms.abs().amax(1).view(torch.int64) >> 52).clamp(min=30)
    unit = ((exponent - 29) << 52).view(torch.float64)
    scaled = terms / unit[:, None]
    high, low = scaled.long().sum(1), (scaled.frac() * 2.0**30).long().sum(1)
    return (high.double() + low.double() * 2.0**-30) * unit + rows.where(~finite, 0.0).sum(1)


def sum_in_triton(rows: Float[Tensor, "rows width"]) -> Float64[Tensor, " rows"]:
    """Return the sums from one launch, with no temporary in float64."""
    count, width = rows.shape
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32)).contiguous()
    out = rows.new_empty(count, dtype=torch.float64)
    block = min(max(triton.next_power_of_2(width), 16), TILE)
    together = TILE // block
    with torch.cuda.device_of(rows):
        grid = (triton.cdiv(count, together),)
        _sums[grid](rows, out, count, width, together, block, num_warps=16)
    return out


@triton.jit(do_not_specialize=["count"])
def _sums(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x_rows = x_ptr + tl.minimum(row, count - 1)[:, None] * width
    largest = tl.zeros((ROWS, BLOCK), x_ptr.dtype.element_ty)
    not_finite = tl.zeros((ROWS, BLOCK), x_ptr.dtype.element_ty)  # 0, an infinity or NaN
    for start in range(0, width, BLOCK):
        column = (start + tl.arange(0, BLOCK))[None, :]
        x = tl.load(x_rows + column, column < width, 0.0)
        finite = tl.abs(x) < float("inf")
        largest = tl.maximum(largest, tl.where(finite, tl.abs(x), 0.0))
        not_finite += tl.where(finite, 0.0, x)

    # Two powers of 2, built from their exponent bits. `scale` brings the largest term under 2**30.
    exponent = tl.maximum(tl.max(largest, 1).to(tl.float64).to(tl.int64, bitcast=True) >> 52, 30)
    scale = ((2046 + 29 - exponent) << 52).to(tl.float64, bitcast=True)
    unit = ((exponent - 29) << 52).to(tl.float64, bitcast=True)
    high, low = tl.zeros((ROWS, BLOCK), tl.int64), tl.zeros((ROWS, BLOCK), tl.int64)
    for start in range(0, width, BLOCK):
        column = (start + tl.arange(0, BLOCK))[None, :]
        x = tl.load(x_rows + column, column < width, 0.0)
        scaled = tl.where(tl.abs(x) < float("inf"), x, 0.0).to(tl.float64) * scale[:, None]
        whole = scaled.to(tl.int32)
        high += whole
        low += ((scaled - whole.to(tl.float64)) * 2.0**30).to(tl.int32)
    total = tl.sum(high, 1).to(tl.float64) + tl.sum(low, 1).to(tl.float64) * 2.0**-30
    tl.store(out_ptr + row, total * unit + tl.sum(not_finite, 1).to(tl.float64), row < count)
