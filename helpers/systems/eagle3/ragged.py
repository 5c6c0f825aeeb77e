"""Lay the real tokens of a padded batch end to end, and put results back in their places."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from jaxtyping import Int, Shaped
from torch import Tensor

LEAST_SAVING = 1 / 8  # of the tokens; moving them costs about a twentieth of a step


@dataclass(frozen=True)
class Packing:
    """Where the sequences of a [batch, length] tensor lie in one row, and their padded sizes."""

    length: int
    sizes: tuple[int, ...]
    starts: Int[Tensor, " batch+1"]

    def pack(
        self, x: Shaped[Tensor, "batch length width"], live: Int[Tensor, " batch"]
    ) -> Shaped[Tensor, "1 tokens width"]:
        """Return the first `live` tokens of each sequence, padded to its size, in one row."""
        return _Move.apply(x, self, live, True)

    def unpack(
        self, x: Shaped[Tensor, "1 tokens width"], live: Int[Tensor, " batch"]
    ) -> Shaped[Tensor, "batch length width"]:
        """Undo `pack`. Each is the other's backward pass."""
        return _Move.apply(x, self, live, False)

    def sequences(self, x: Shaped[Tensor, "1 tokens *rest"]) -> list[Tensor]:
        """Return a batch of one for each non-empty sequence, with the strides it has alone.

        cuDNN makes a plan for each shape and strides, so these must not depend on the neighbours.
        """
        return [part[None] for part in x[0].split(self.sizes) if len(part)]


def packing_for(
    lengths: list[int], length: int, bucket: int, device: torch.device
) -> Packing | None:
    """Return a packing in whole buckets, or None if it would save too little.

    Each sequence then needs a causal kernel of its own, which a bucket saved should pay for.
    """
    *sizes, padded = (-(-tokens // bucket) * bucket for tokens in (*lengths, length))
    saved = len(sizes) * padded - sum(sizes)
    if not any(sizes) or saved < len(sizes) * max(bucket, LEAST_SAVING * padded):
        return None
    return Packing(length, tuple(sizes), torch.tensor([0, *accumulate(sizes)], device=device))


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing, live: Tensor, pack: bool) -> Tensor:
        ctx.back = packing, live, not pack
        batch, length, width = len(packing.sizes), packing.length, x.shape[-1]
        out = x.new_empty((1, sum(packing.sizes), width) if pack else (batch, length, width))
        # The interpreter's time goes by the number of programs.
        tokens, channels = 4 if x.is_cuda else 128, min(1024, triton.next_power_of_2(width))
        grid = triton.cdiv(max(packing.sizes) if pack else length, tokens), batch
        places = packing.starts, live.contiguous(), length
        with torch.cuda.device_of(x):
            _move[grid](x.contiguous(), out, *places, pack, width, tokens, channels)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad, *ctx.back), None, None, None


@triton.jit(do_not_specialize=["length"])
def _move(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    live_ptr: tl.tensor,
    length: tl.tensor,
    PACK: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    batch = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    start = tl.load(starts_ptr + batch)
    room = tl.load(starts_ptr + batch + 1) - start
    live = (token < tl.load(live_ptr + batch)) & (token < room) & (token < length)
    padded, packed = (batch * length + token) * WIDTH, (start + token) * WIDTH
    if PACK:
        source, target, exists = x_ptr + padded, out_ptr + packed, token < room
    else:
        source, target, exists = x_ptr + packed, out_ptr + padded, token < length
    for first in range(0, WIDTH, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        values = tl.load(source + channel, live & (channel < WIDTH), 0)
        tl.store(target + channel, values, exists & (channel < WIDTH))
