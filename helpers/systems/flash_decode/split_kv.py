"""How flash-attn 2.8 cuts a KV cache into pieces when it decodes, and the arithmetic of a cut."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor

BLOCK = 256  # keys in a block, for heads of up to 64 channels


def num_splits(allocated: int, batch: int, heads: int, multiprocessors: int) -> int:
    """The fewest pieces that keep the card nearly as full as any number of pieces could."""
    blocks, jobs, slots = math.ceil(allocated / BLOCK), batch * heads, 2 * multiprocessors
    if jobs >= 0.8 * slots:
        return 1
    fullness = {}
    for splits in range(1, min(blocks, slots, 128) + 1):
        if splits == 1 or math.ceil(blocks / splits) < math.ceil(blocks / (splits - 1)):
            waves = jobs * splits / slots
            fullness[splits] = waves / math.ceil(waves)
    return min(s for s, full in fullness.items() if full >= 0.85 * max(fullness.values()))


def cuts(used: int, allocated: int, splits: int) -> list[int]:
    """Where the pieces of the used keys begin and end. The allocation sets their size."""
    piece = BLOCK * math.ceil(math.ceil(allocated / BLOCK) / splits)
    return [*range(0, used, piece), used]


def split_attention(
    q: Float[Tensor, "heads dim"],
    k: Float[Tensor, "heads keys dim"],
    v: Float[Tensor, "heads keys dim"],
    bounds: Sequence[int],
) -> Float[Tensor, "heads dim"]:
    """One query's attention, a piece at a time. Each piece's weights round to q's dtype."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (k.to(wide) @ q.to(wide)[..., None])[..., 0] / math.sqrt(q.shape[-1])
    outputs, log_sums = [], []
    for start, end in pairwise(bounds):
        piece = scores[:, start:end]
        weights = (piece - piece.amax(dim=1, keepdim=True)).exp()
        total = (weights.to(q.dtype).to(wide)[:, None] @ v[:, start:end].to(wide))[:, 0]
        outputs.append(total / weights.sum(dim=1, keepdim=True))
        log_sums.append(piece.logsumexp(dim=1))
    shares = torch.stack(log_sums).softmax(dim=0)
    return (shares[..., None] * torch.stack(outputs)).sum(dim=0).to(q.dtype)
