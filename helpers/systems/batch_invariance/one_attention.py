"""One attention kernel for prefill and decoding, whose blocks start at a request's first key."""

import math

import torch
import triton
import triton.language as tl
from jaxtyping import Bool, Float
from torch import Tensor

from helpers.systems.batch_invariance.operands import add_product, ready

# These two fix the order of every sum, so they depend on nothing.
QUERIES, KEYS = 64, 64
WIDEST_HEAD = 128


def attention(
    query: Float[Tensor, "batch heads queries dim"],
    key: Float[Tensor, "batch kv_heads keys dim"],
    value: Float[Tensor, "batch kv_heads keys dim"],
    attn_mask: Bool[Tensor, "#batch 1 #queries keys"] | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Float[Tensor, "batch heads queries dim"]:
    """`scaled_dot_product_attention`. It has no gradient of its own."""
    _check(query, key, value, attn_mask, dropout_p, enable_gqa)
    q, k, v = ready(query, key, value)
    (batch, heads, queries, dim), (kv_heads, keys) = q.shape, k.shape[1:3]
    mask = q if attn_mask is None else attn_mask.expand(batch, 1, queries, keys).view(torch.uint8)
    out = q.new_empty(batch, queries, heads, dim).transpose(1, 2)
    group, factor = heads // kv_heads, (dim**-0.5 if scale is None else scale) * math.log2(math.e)
    if factor <= 0:
        raise ValueError(f"the scale must be positive, not {scale}")
    if out.numel():
        with torch.cuda.device_of(q):
            _attend[(batch * kv_heads, triton.cdiv(queries * group, QUERIES))](
                *(q, q.stride()[:3], k, k.stride()[:3], v, v.stride()[:3], out, out.stride()[:3]),
                *(mask, *(mask.stride(axis) for axis in (0, 2, 3)), queries, keys, factor),
                *(kv_heads, group, dim, max(16, triton.next_power_of_2(dim)), QUERIES, KEYS),
                *(attn_mask is not None, is_causal, q.is_cuda),
                num_stages=3 if dim * q.itemsize <= 128 else 2 if q.itemsize == 2 else 1,
                enable_fp_fusion=False,  # or each variant might round in other places
            )
    return out.to(query.dtype)


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, gqa: bool) -> None:
    fits = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    if not fits or (q.shape[1] % k.shape[1] if gqa else q.shape[1] != k.shape[1]):
        shapes = [list(x.shape) for x in (q, k, v)]
        raise ValueError(f"attention needs [batch, heads, tokens, dim] that fit, not {shapes}")
    if q.shape[3] > WIDEST_HEAD:
        raise ValueError(f"a head may have {WIDEST_HEAD} channels, not {q.shape[3]}")
    if dropout:
        raise ValueError("dropout cannot be batch-invariant here; call model.eval()")
    if mask is not None and (mask.dtype != torch.bool or mask.shape[-3:-2].numel() > 1):
        found = f"{mask.dtype}{list(mask.shape)}"
        raise ValueError(f"the mask must be boolean, and the same for all heads, not {found}")


@triton.jit
def _visible(
    mask_rows: tl.tensor, mask_key: tl.tensor, key: tl.tensor, end: tl.tensor
) -> tl.tensor:
    return tl.load(mask_rows[:, None] + key[None, :] * mask_key, key[None, :] < end, 0) != 0


@triton.jit
def _visible_span(
    mask_rows: tl.tensor, mask_key: tl.tensor, keys: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first key that any of these queries sees, and one past the last."""
    first = tl.full((mask_rows.shape[0], KEYS), 2**30, tl.int32)
    end = tl.zeros((mask_rows.shape[0], KEYS), tl.int32)
    for start in range(0, keys, KEYS):
        key = start + tl.arange(0, KEYS)
        seen = _visible(mask_rows, mask_key, key, keys)
        first = tl.where(seen, tl.minimum(first, key[None, :]), first)
        end = tl.where(seen, key[None, :] + 1, end)
    return tl.min(first), tl.max(end)


@triton.jit
def _fold_in(
    scores: tl.tensor,
    v: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    factor: tl.tensor,
    GPU: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add one block of keys to a running softmax. A block that is all masked changes no bit."""
    higher = tl.maximum(top, tl.max(scores, 1) * factor)
    weights, old = tl.exp2(tl.fma(scores, factor, -higher[:, None])), tl.exp2(top - higher)
    weights, old = weights.to(v.dtype), old[:, None]
    # A product with ones, since tl.sum's order follows a layout that the compiler chooses.
    ones = tl.full((v.shape[0], 16), 1.0, tl.float32).to(v.dtype)
    total = add_product(weights, ones, total * old, GPU)
    return higher, total, add_product(weights, v, mixed * old, GPU)


@triton.jit(do_not_specialize=["mask_batch", "mask_query", "queries", "keys"])
def _attend(
    q_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_ptr: tl.tensor,
    k_strides: tl.tuple,
    v_ptr: tl.tensor,
    v_strides: tl.tuple,
    out_ptr: tl.tensor,
    out_strides: tl.tuple,
    mask_ptr: tl.tensor,
    mask_batch: tl.tensor,
    mask_query: tl.tensor,
    mask_key: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    factor: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_UP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    GPU: tl.constexpr,
) -> None:
    """A program's rows are the heads that share a KV head, token after token."""
    batch = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    last_first = tl.num_programs(1) - 1 - tl.program_id(1)  # the longest start soonest
    row = last_first * QUERIES + tl.arange(0, QUERIES)
    token, head = tl.minimum(row // GROUP, queries - 1), kv_head * GROUP + row % GROUP
    channel = tl.arange(0, DIM_UP)[None, :]
    real = (channel < DIM) | (DIM == DIM_UP)
    at = batch * q_strides[0] + head * q_strides[1] + token.to(tl.int64) * q_strides[2]
    q = tl.load(q_ptr + at[:, None] + channel, real, 0.0)
    k_ptr += batch * k_strides[0] + kv_head * k_strides[1]
    v_ptr += batch * v_strides[0] + kv_head * v_strides[1]

    first, end = 0, keys
    if MASKED:
        mask_rows = mask_ptr + batch * mask_batch + token.to(tl.int64) * mask_query
        first, end = _visible_span(mask_rows, mask_key, keys, KEYS)
    if CAUSAL:
        end = tl.minimum(end, tl.max(token) + 1)
    top = tl.full((QUERIES,), -1e30, tl.float32)
    total, mixed = tl.zeros((QUERIES, 16), tl.float32), tl.zeros((QUERIES, DIM_UP), tl.float32)
    for start in range(first, end, KEYS):
        key = start + tl.arange(0, KEYS)
        wanted, far = (key[:, None] < end) & real, key.to(tl.int64)[:, None]
        k = tl.load(k_ptr + far * k_strides[2] + channel, wanted, 0.0)
        v = tl.load(v_ptr + far * v_strides[2] + channel, wanted, 0.0)
        scores = add_product(q, tl.trans(k), tl.zeros((QUERIES, KEYS), tl.float32), GPU)
        seen = key[None, :] < end
        if MASKED:
            seen = _visible(mask_rows, mask_key, key, end)
        if CAUSAL:
            seen = seen & (key[None, :] <= token[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        top, total, mixed = _fold_in(scores, v, top, total, mixed, factor, GPU)
    sums = tl.max(total, 1)  # its 16 columns are equal
    out = mixed / tl.where(sums == 0, 1.0, sums)[:, None]
    at = batch * out_strides[0] + head * out_strides[1] + token.to(tl.int64) * out_strides[2]
    tl.store(out_ptr + at[:, None] + channel, out, (row < queries * GROUP)[:, None] & real)
