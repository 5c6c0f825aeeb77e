"""The part of EAGLE-3's attention in which a query sees only its own position in later steps.

Both kernels work in place on the results of a causal attention over the first step's keys. Queries
are [batch, length, heads, dim], keys and values [batch, length, kv_heads, dim], and the
log-sum-exp [batch, heads, length]. All are contiguous, and the length is a multiple of 128.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from helpers.performance.launcher import Launcher

# A dead row gets this log-sum-exp. Its weights, exp(score - DEAD), are then zero in every backward.
DEAD = tl.constexpr(1e30)


def merge(
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    live: Tensor,
) -> None:
    """Fold steps 1 onward into `out` and `lse`, and zero the rows from `live` on."""
    alive = torch.arange(q.shape[1], device=q.device) < live[:, None]
    merge_where(q, keys, values, out, lse, alive)


def merge_where(
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    alive: Tensor,
) -> None:
    """Run `merge` with a mask of any dtype and strides. Rows at its zeros or past it are dead."""
    mask_layout = alive.shape[1], *alive.stride()
    launch = _launcher(q.shape, keys[0].shape[2], len(keys), q.is_cuda, mask_layout)
    launch(q, tuple(keys), tuple(values), out, lse, alive)


def backward(
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    d_q: Tensor,
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Add these keys' share to `d_q`, and return their gradients and the values'."""
    if not keys:
        return (), ()
    sums = q.new_zeros(1 + len(keys), 2, *keys[0].shape)  # the first pair is the triangle's
    add_gradients(q, [keys[0], *keys], [values[0], *values], out, lse, grad_output, d_q, (), sums)
    return sums[1:, 0].unbind(), sums[1:, 1].unbind()


def add_gradients(
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    d_q: Tensor,
    d_first: Sequence[Tensor],
    sums: Tensor,
) -> None:
    """Add the share of steps 1 onward to `d_q` and `sums`, and the triangle's `d_first` to `sums`.

    `sums` is [steps, 2, batch, length, kv_heads, dim]: each step's keys, and then its values.
    """
    launch = _launcher(q.shape, keys[0].shape[2], len(keys), q.is_cuda)
    launch(q, tuple(keys), tuple(values), out, lse, grad_output, d_q, tuple(d_first), sums)


@lru_cache(maxsize=1024)
def _launcher(
    shape: torch.Size, kv_heads: int, steps: int, on_gpu: bool, mask_layout: tuple[int, ...] = ()
) -> Launcher:
    """Return the merge's launcher, or the backward's if there is no mask's width and strides."""
    batch, length, heads, dim = shape
    group, tokens = heads // kv_heads, 8 if on_gpu else 128
    sizes = kv_heads, group, dim, triton.next_power_of_2(group), triton.next_power_of_2(dim), tokens
    grid = length // tokens * kv_heads, batch
    return Launcher(
        _merge if mask_layout else _backward, grid, *mask_layout, length, dim**-0.5, steps, *sizes
    )


@triton.jit
def _places(
    length: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GROUP_UP: tl.constexpr,
    DIM_UP: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Offsets and masks for a [group, tokens, dim] tile: the queries that share one KV head.

    With the group outermost, each thread holds all of it, and summing over it moves no data.
    """
    batch, kv_head = tl.program_id(1).to(tl.int64), tl.program_id(0) % KV_HEADS
    member = tl.arange(0, GROUP_UP)[:, None, None]
    token = tl.program_id(0) // KV_HEADS * TOKENS + tl.arange(0, TOKENS)[None, :, None]
    channel = tl.arange(0, DIM_UP)[None, None, :]
    at_kv = ((batch * length + token) * KV_HEADS + kv_head) * DIM + channel
    at_q = (((batch * length + token) * KV_HEADS + kv_head) * GROUP + member) * DIM + channel
    at_lse = ((batch * KV_HEADS + kv_head) * GROUP + member) * length + token
    return token, at_q, at_kv, at_lse, member < GROUP, channel < DIM


@triton.jit(do_not_specialize=["alive_ptr", "width", "down", "across", "length"])
def _merge(
    q_ptr: tl.tensor,
    key_ptrs: tl.tuple,
    value_ptrs: tl.tuple,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    alive_ptr: tl.tensor,
    width: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    STEPS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GROUP_UP: tl.constexpr,
    DIM_UP: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token, at_q, at_kv, at_lse, member, channel = _places(
        length, KV_HEADS, GROUP, DIM, GROUP_UP, DIM_UP, TOKENS
    )
    alive_ptr += tl.program_id(1).to(tl.int64) * down + token.to(tl.int64) * across
    live = tl.load(alive_ptr, token < width, 0) != 0
    if STEPS == 1:  # nothing to merge, so touch only the dead rows
        tl.store(out_ptr + at_q, 0.0, member & channel & ~live)
        tl.store(lse_ptr + at_lse, DEAD, member & ~live)
    else:
        q = tl.load(q_ptr + at_q, member & channel, 0.0).to(tl.float32) * scale
        out = tl.load(out_ptr + at_q, member & channel, 0.0).to(tl.float32)
        top = tl.load(lse_ptr + at_lse, member, 0.0)
        total = tl.full(top.shape, 1.0, tl.float32)
        for step in tl.static_range(1, STEPS):
            k = tl.load(key_ptrs[step] + at_kv, channel, 0.0).to(tl.float32)
            v = tl.load(value_ptrs[step] + at_kv, channel, 0.0).to(tl.float32)
            score = tl.sum(q * k, axis=2, keep_dims=True)
            higher = tl.maximum(top, score)
            old, new = tl.exp(top - higher), tl.exp(score - higher)
            out, total, top = out * old + v * new, total * old + new, higher
        tl.store(out_ptr + at_q, tl.where(live, out * (1 / total), 0.0), member & channel)
        tl.store(lse_ptr + at_lse, tl.where(live, top + tl.log(total), DEAD), member)


@triton.jit(do_not_specialize=["length"])
def _backward(
    q_ptr: tl.tensor,
    key_ptrs: tl.tuple,
    value_ptrs: tl.tuple,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    d_q_ptr: tl.tensor,
    d_first_ptrs: tl.tuple,
    sums_ptr: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    STEPS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GROUP_UP: tl.constexpr,
    DIM_UP: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    _, at_q, at_kv, at_lse, member, channel = _places(
        length, KV_HEADS, GROUP, DIM, GROUP_UP, DIM_UP, TOKENS
    )
    sums, each = sums_ptr + at_kv, tl.num_programs(1).to(tl.int64) * length * KV_HEADS * DIM
    for n in tl.static_range(len(d_first_ptrs)):
        _add(sums + n * each, tl.load(d_first_ptrs[n] + at_kv, channel), channel)
    if STEPS > 1:
        q = tl.load(q_ptr + at_q, member & channel, 0.0).to(tl.float32)
        d_out = tl.load(d_out_ptr + at_q, member & channel, 0.0).to(tl.float32)
        d_q = tl.load(d_q_ptr + at_q, member & channel, 0.0).to(tl.float32)
        lse = tl.load(lse_ptr + at_lse, member, DEAD)
        out = tl.load(out_ptr + at_q, member & channel, 0.0).to(tl.float32)
        mean = tl.sum(d_out * out, axis=2, keep_dims=True)
        for step in tl.static_range(1, STEPS):
            k = tl.load(key_ptrs[step] + at_kv, channel, 0.0).to(tl.float32)
            v = tl.load(value_ptrs[step] + at_kv, channel, 0.0).to(tl.float32)
            weight = tl.exp(tl.sum(q * k, axis=2, keep_dims=True) * scale - lse)
            d_score = weight * (tl.sum(d_out * v, axis=2, keep_dims=True) - mean) * scale
            d_q += d_score * k
            sums += 2 * each
            _add(sums, tl.sum(d_score * q, axis=0, keep_dims=True), channel)
            _add(sums + each, tl.sum(weight * d_out, axis=0, keep_dims=True), channel)
        tl.store(d_q_ptr + at_q, d_q, member & channel)


@triton.jit
def _add(at: tl.tensor, more: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at, tl.load(at, mask).to(tl.float32) + more.to(tl.float32), mask)
