"""flash-attn 2.8's split-KV decoding: how it splits the cache, and how it combines the splits."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor

BLOCK = 256  # keys in a block, for heads of up to 64 channels


def num_splits(allocated: int, batch: int, heads: int, multiprocessors: int) -> int:
    """Return the fewest splits that keep the GPU nearly as busy as any number could."""
    blocks, jobs, slots = math.ceil(allocated / BLOCK), batch * heads, 2 * multiprocessors
    if jobs >= 0.8 * slots:
        return 1
    efficiency = {}
    for splits in range(1, min(blocks, slots, 128) + 1):
        if splits == 1 or math.ceil(blocks / splits) < math.ceil(blocks / (splits - 1)):
            waves = jobs * splits / slots
            efficiency[splits] = waves / math.ceil(waves)
    return min(s for s, share in efficiency.items() if share >= 0.85 * max(efficiency.values()))


def cuts(used: int, allocated: int, splits: int) -> list[int]:
    """Return the bounds of the used keys' splits. The allocated length sets their size."""
    split = BLOCK * math.ceil(math.ceil(allocated / BLOCK) / splits)
    return [*range(0, used, split), used]


def split_attention(
    q: Float[Tensor, "heads dim"],
    k: Float[Tensor, "heads keys dim"],
    v: Float[Tensor, "heads keys dim"],
    bounds: Sequence[int],
) -> Float[Tensor, "heads dim"]:
    """Return one query's attention, split by split. Each split's weights round to q's dtype."""
    acc_dtype = torch.promote_types(q.dtype, torch.float32)
    scores = (k.to(acc_dtype) @ q.to(acc_dtype)[..., None])[..., 0] / math.sqrt(q.shape[-1])
    outputs, log_sums = [], []
    for start, end in pairwise(bounds):
        split = scores[:, start:end]
        weights = (split - split.amax(dim=1, keepdim=True)).exp()
        total = (weights.to(q.dtype).to(acc_dtype)[:, None] @ v[:, start:end].to(acc_dtype))[:, 0]
        outputs.append(total / weights.sum(dim=1, keepdim=True))
        log_sums.append(split.logsumexp(dim=1))
    shares = torch.stack(log_sums).softmax(dim=0)
    return (shares[..., None] * torch.stack(outputs)).sum(dim=0).to(q.dtype)
