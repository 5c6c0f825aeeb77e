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
    """Rotate channels i and i + dim/2 by position x frequency. Rows past `length` are zero."""
    return _Rope.apply(x, positions, frequencies.contiguous(), padded)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, frequencies: Tensor, padded: int) -> Tensor:
        ctx.save_for_backward(positions, frequencies)
        return rotate((x,), positions, frequencies, padded, 1.0)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        positions, frequencies = ctx.saved_tensors
        return *rotate((grad,), positions, frequencies, positions.shape[1], -1.0), None, None, None


def rotate(
    xs: tuple[Tensor, ...], positions: Tensor, frequencies: Tensor, rows: int, sign: float
) -> tuple[Tensor, ...]:
    """Rotate tensors that differ only in their heads, forward or back, in one launch."""
    shapes = tuple([x.shape for x in xs])
    outs = tuple([x.new_empty(s[0], rows, s[2], s[3]) for x, s in zip(xs, shapes, strict=True)])
    launch = _launcher(shapes, rows, positions.shape[1], positions.stride(), sign, xs[0].is_cuda)
    launch(positions, frequencies, tuple([x.contiguous() for x in xs]), outs)
    return outs


@lru_cache(maxsize=256)
def _launcher(
    shapes: tuple[torch.Size, ...],
    rows: int,
    length: int,
    strides: tuple[int, int],
    sign: float,
    on_gpu: bool,
) -> Launcher:
    batch, rows_in, _, dim = shapes[0]
    tokens = 2 if on_gpu else 128  # the interpreter's time goes by the number of programs
    heads = tuple(shape[2] for shape in shapes)
    heads_up, pairs_up = tuple(map(triton.next_power_of_2, heads)), triton.next_power_of_2(dim // 2)
    grid, sizes = (triton.cdiv(rows, tokens), batch), (tokens, heads, dim // 2, heads_up, pairs_up)
    return Launcher(_turn, grid, sign, rows_in, rows, length, *strides, *sizes)


@triton.jit(do_not_specialize=["rows_in", "rows_out", "length", "down", "across"])
def _turn(
    positions_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    x_ptrs: tl.tuple,
    out_ptrs: tl.tuple,
    sign: tl.tensor,
    rows_in: tl.tensor,
    rows_out: tl.tensor,
    length: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS_UP: tl.constexpr,
    PAIRS_UP: tl.constexpr,
) -> None:
    batch = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    pair = tl.arange(0, PAIRS_UP)
    position = tl.load(positions_ptr + batch * down + token * across, token < length, 0)
    frequency = tl.load(frequencies_ptr + pair, pair < PAIRS, 0.0)
    angle = position.to(tl.float32)[:, None] * frequency[None, :]
    cos, sin = tl.cos(angle)[:, None, :], sign * tl.sin(angle)[:, None, :]

    token = token[:, None, None]
    for n in tl.static_range(len(x_ptrs)):
        head = tl.arange(0, HEADS_UP[n])[None, :, None]
        inside = (head < HEADS[n]) & (pair[None, None, :] < PAIRS)
        channel = head * 2 * PAIRS + pair[None, None, :]
        source = x_ptrs[n] + (batch * rows_in + token) * (HEADS[n] * 2 * PAIRS) + channel
        target = out_ptrs[n] + (batch * rows_out + token) * (HEADS[n] * 2 * PAIRS) + channel
        a = tl.load(source, inside & (token < length), 0.0).to(tl.float32)
        b = tl.load(source + PAIRS, inside & (token < length), 0.0).to(tl.float32)
        tl.store(target, a * cos - b * sin, inside & (token < rows_out))
        tl.store(target + PAIRS, b * cos + a * sin, inside & (token < rows_out))
