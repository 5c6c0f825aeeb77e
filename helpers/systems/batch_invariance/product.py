"""A linear layer that never splits a sum, so that a token's result has one order of addition."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from helpers.systems.batch_invariance.operands import add_product, ready


class Tile(NamedTuple):
    """A program's share of the result, and how it reads. None of this changes the order."""

    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int


INTERPRETED = Tile(64, 256, 64, 4, 1)
MODEST = Tile(32, 64, 64, 4, 3)  # for float32, and for cards with little shared memory
ROOMY = 200 * 1024
# For at most so many tokens and outputs. Narrow tiles give every multiprocessor a share of a small
# layer, which is what cuBLAS splits its sums for. They were tuned on an H100.
TILES = {
    (32, 1024): Tile(16, 16, 256, 2, 8),
    (32, 4096): Tile(16, 32, 256, 2, 6),
    (32, torch.inf): Tile(32, 64, 256, 4, 4),
    (128, 4096): Tile(64, 32, 128, 4, 8),
    (128, torch.inf): Tile(128, 128, 64, 8, 6),
    (512, 4096): Tile(64, 128, 64, 4, 6),
    (torch.inf, 1024): Tile(64, 128, 64, 4, 6),
    (torch.inf, torch.inf): Tile(256, 128, 64, 8, 4),
}


def linear(
    input: Float[Tensor, "*tokens inputs"],
    weight: Float[Tensor, "outputs inputs"],
    bias: Float[Tensor, " outputs"] | None = None,
) -> Float[Tensor, "*tokens outputs"]:
    """`torch.nn.functional.linear`, summed in float32. It has no gradient of its own."""
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"cannot multiply {list(input.shape)} by a weight of {list(weight.shape)}")
    outputs, inputs = weight.shape
    tokens = input.shape[:-1].numel()
    x, w = ready(input.reshape(tokens, inputs), weight)
    out = x.new_empty(tokens, outputs)
    tile = tile_for(x, outputs)
    if out.numel():
        with torch.cuda.device_of(x):
            _product[(triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs, tile.outputs),)](
                *(x, x.stride(0), w, w.stride(0), out, tokens, outputs, inputs, *tile[:3]),
                WHOLE=inputs % tile.depth == 0,
                GPU=x.is_cuda,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
    out = out.to(input.dtype).view(*input.shape[:-1], outputs)
    return out if bias is None else out + bias


def tile_for(x: Float[Tensor, "tokens inputs"], outputs: int) -> Tile:
    if not x.is_cuda:
        return INTERPRETED
    card: Any = torch.cuda.get_device_properties(x.device)
    if x.dtype == torch.float32 or card.shared_memory_per_block_optin < ROOMY:
        return MODEST
    return next(tile for most, tile in TILES.items() if len(x) <= most[0] and outputs <= most[1])


@triton.jit
def _whole_sums(
    x_rows: tl.tensor,
    live: tl.tensor,
    w_rows: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    GPU: tl.constexpr,
) -> tl.tensor:
    """One program adds every term of its results, from the first to the last."""
    total = tl.zeros((x_rows.shape[0], w_rows.shape[0]), tl.float32)
    for start in range(0, inputs, DEPTH):
        term = start + tl.arange(0, DEPTH)
        inside = (term < inputs) | WHOLE
        x = tl.load(x_rows[:, None] + term[None, :], live[:, None] & inside[None, :], 0.0)
        w = tl.load(w_rows[None, :] + term[:, None], inside[:, None], 0.0)
        total = add_product(x, w, total, GPU)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    w_ptr: tl.tensor,
    w_stride: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    GPU: tl.constexpr,
) -> None:
    # Neighbouring programs share a strip of the weight, which is then read from memory once.
    down = tl.cdiv(tokens, TOKENS)
    token = tl.program_id(0) % down * TOKENS + tl.arange(0, TOKENS)
    output = tl.program_id(0) // down * OUTPUTS + tl.arange(0, OUTPUTS)
    x_rows = x_ptr + token.to(tl.int64) * x_stride
    w_rows = w_ptr + tl.minimum(output, outputs - 1).to(tl.int64) * w_stride
    total = _whole_sums(x_rows, token < tokens, w_rows, inputs, DEPTH, WHOLE, GPU)
    place = token.to(tl.int64)[:, None] * outputs + output[None, :]
    tl.store(out_ptr + place, total, (token[:, None] < tokens) & (output[None, :] < outputs))
