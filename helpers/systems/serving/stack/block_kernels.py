"""The kernels. As on a GPU, they work a block of columns at a time, and find values by strides."""

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.systems.serving.toy_checkpoint import EPSILON

BLOCK = 32
Rows = Float[Tensor, "rows width"]


def block(x: Rows, start: int, strides: tuple[int, ...]) -> Float[Tensor, "rows block"]:
    """Return the memory of up to BLOCK columns of `x`, from column `start`."""
    shape = len(x), min(BLOCK, x.shape[1] - start)
    return x.as_strided(shape, strides, x.storage_offset() + start * strides[1])


def rms_norm(x: Rows, weight: Float[Tensor, " width"]) -> Rows:
    """Return each row over its root mean square, times a weight for each column."""
    rows, width = x.shape
    squares = x.new_zeros(rows, 1)
    for start in range(0, width, BLOCK):
        squares += block(x, start, x.stride()).square().sum(1, keepdim=True)
    scale = (squares / width + EPSILON).rsqrt()
    normed = x.new_empty(rows, width)
    for first in range(0, width, BLOCK):
        scaled = block(x, first, x.stride()) * scale
        block(normed, first, normed.stride()).copy_(scaled * weight[first : first + BLOCK])
    return normed


def swiglu(gate: Rows, up: Rows) -> Rows:
    """Return the MLP's activation: silu(gate) * up."""
    rows, columns = gate.shape
    result = gate.new_zeros(rows, columns)
    for start in range(0, columns, BLOCK):
        g = block(gate, start, gate.stride())
        u = block(up, start, up.stride())
        block(result, start, result.stride()).copy_(g * torch.sigmoid(g) * u)
    return result
