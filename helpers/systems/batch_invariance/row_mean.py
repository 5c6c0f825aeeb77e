"""The mean inside a norm, with one program for each row however few rows there are."""

import torch
import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from helpers.systems.batch_invariance.operands import ready

WIDEST = 2048  # values that a program loads at once


def row_mean(x: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows"]:
    """`x.mean(-1)`, summed in float32. It has no gradient of its own."""
    count, width = x.shape[:-1].numel(), x.shape[-1]
    (rows,) = ready(x.reshape(count, width).contiguous())
    out = rows.new_empty(count)
    block = min(triton.next_power_of_2(max(width, 1)), WIDEST)
    if count:
        with torch.cuda.device_of(rows):
            _means[(count,)](rows, out, width, block, num_warps=4 if block > 256 else 1)
    return out.to(x.dtype).view(x.shape[:-1])


@triton.jit
def _means(x_ptr: tl.tensor, out_ptr: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        totals += tl.load(x_ptr + row * width + column, column < width, 0.0).to(tl.float32)
    tl.store(out_ptr + row, tl.sum(totals) / width)
