"""Rotary embedding in one pass over memory, which can also pad the sequence with zeros."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from jaxtyping import Float, Float32, Int
from torch import Tensor

from helpers.performance.launcher import Launcher


def rope(
    x: Float[Tensor, "batch length heads dim"],
    positions: Int[Tensor, "batch length"],
    frequencies: Float32[Tensor, " pairs"],
    padded: int,
) -> Float[Tensor, "batch padded heads dim"]:
    """Turn channels i and i + dim/2 through position x frequency. Rows past `length` are zero."""
    return rope_each((x,), positions, frequencies, padded)[0]


def rope_each(
    tensors: tuple[Tensor, ...], positions: Tensor, frequencies: Tensor, padded: int
) -> tuple[Tensor, ...]:
    """`rope` of several tensors at the same positions, as one step for autograd."""
    return _Rope.apply(positions.contiguous(), frequencies.contiguous(), padded, *tensors)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, positions: Tensor, frequencies: Tensor, padded: int, *xs: Tensor) -> Any:
        ctx.save_for_backward(positions, frequencies)
        return tuple(_launch(x, positions, frequencies, padded, 1.0) for x in xs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        positions, frequencies = ctx.saved_tensors
        turned = (_launch(g, positions, frequencies, positions.shape[1], -1.0) for g in grads)
        return None, None, None, *turned


def _launch(x: Tensor, positions: Tensor, frequencies: Tensor, rows: int, sign: float) -> Tensor:
    batch, _, heads, dim = x.shape
    out = x.new_empty(batch, rows, heads, dim)
    turn = _launcher(x.shape, rows, positions.shape[1], sign, x.is_cuda)
    turn(x.contiguous(), out, positions, frequencies)
    return out


@lru_cache(maxsize=256)
def _launcher(shape: torch.Size, rows: int, length: int, sign: float, on_card: bool) -> Launcher:
    batch, given, heads, dim = shape
    tokens = 2 if on_card else 128  # the interpreter's time goes by the number of programs
    sizes = tokens, heads, dim // 2, triton.next_power_of_2(heads), triton.next_power_of_2(dim // 2)
    return Launcher(_turn, (triton.cdiv(rows, tokens), batch), sign, given, rows, length, *sizes)


@triton.jit(do_not_specialize=["rows_in", "rows_out", "length"])
def _turn(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    sign: tl.tensor,
    rows_in: tl.tensor,
    rows_out: tl.tensor,
    length: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS_UP: tl.constexpr,
    PAIRS_UP: tl.constexpr,
) -> None:
    batch = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    pair = tl.arange(0, PAIRS_UP)
    position = tl.load(positions_ptr + batch * length + token, token < length, 0).to(tl.float32)
    angle = position[:, None] * tl.load(frequencies_ptr + pair, pair < PAIRS, 0.0)[None, :]
    cos, sin = tl.cos(angle)[:, None, :], sign * tl.sin(angle)[:, None, :]

    token, head = token[:, None, None], tl.arange(0, HEADS_UP)[None, :, None]
    inside = (head < HEADS) & (pair[None, None, :] < PAIRS)
    channel = head * 2 * PAIRS + pair[None, None, :]
    source = x_ptr + (batch * rows_in + token) * (HEADS * 2 * PAIRS) + channel
    target = out_ptr + (batch * rows_out + token) * (HEADS * 2 * PAIRS) + channel
    a = tl.load(source, inside & (token < length), 0.0).to(tl.float32)
    b = tl.load(source + PAIRS, inside & (token < length), 0.0).to(tl.float32)
    tl.store(target, a * cos - b * sin, inside & (token < rows_out))
    tl.store(target + PAIRS, b * cos + a * sin, inside & (token < rows_out))
