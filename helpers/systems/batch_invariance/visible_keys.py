"""Find the keys that each row of a boolean mask lets through, without a sync with the host."""

import torch
import triton
import triton.language as tl
from jaxtyping import Int32, UInt8
from torch import Tensor

BLOCK = 1024
NO_KEY = tl.constexpr(2**30)


def visible_spans(mask: UInt8[Tensor, "*rows keys"]) -> Int32[Tensor, "*rows 3"]:
    """Return each row's first visible key, one past its last, and 1 if it has holes between.

    The mask must be contiguous.
    """
    spans = mask.new_empty(*mask.shape[:-1], 3, dtype=torch.int32)
    _spans[(mask.shape[:-1].numel(),)](mask, spans, mask.shape[-1], BLOCK)
    return spans


@triton.jit(do_not_specialize=["keys"])
def _spans(mask_ptr: tl.tensor, spans_ptr: tl.tensor, keys: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.full((BLOCK,), NO_KEY, tl.int32)
    end, count = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, keys, BLOCK):
        key = start + tl.arange(0, BLOCK)
        seen = tl.load(mask_ptr + row * keys + key, key < keys, 0) != 0
        first = tl.where(seen, tl.minimum(first, key), first)
        end = tl.where(seen, key + 1, end)
        count += seen.to(tl.int32)
    row_first, row_end = tl.min(first), tl.max(end)
    tl.store(spans_ptr + 3 * row, row_first)
    tl.store(spans_ptr + 3 * row + 1, row_end)
    tl.store(spans_ptr + 3 * row + 2, (tl.sum(count) < row_end - row_first).to(tl.int32))


@triton.jit
def next_visible(
    mask_row: tl.tensor, start: tl.tensor, stop: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Return the next COUNT visible keys from `start`. Past the last one, they are >= `stop`."""
    slot = tl.arange(0, COUNT)
    key, found = tl.zeros((COUNT,), tl.int32) + start, 0
    while (found < COUNT) & (start < stop):
        seen = tl.load(mask_row + start + slot, start + slot < stop, 0) != 0
        rank = found + tl.cumsum(seen.to(tl.int32), 0)
        key += tl.sum((rank[None, :] <= slot[:, None]).to(tl.int32), 1)
        found = tl.max(rank)
        start += COUNT
    return key
