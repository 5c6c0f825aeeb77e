"""A planted fault, to train with: the merge whose gradients are wrong."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.systems.eagle3.attention import Eagle3Attention
from helpers.systems.eagle3.triangle import causal_each


class WrongMerge(Eagle3Attention):
    """It gives the same outputs, but no gradient flows through the triangle's log-sum-exp."""

    def _attend(
        self, q: Tensor, alive: Tensor, packing: Any, keys: list[Tensor], values: list[Tensor]
    ) -> Tensor:
        batch, length, heads, dim = q.shape
        out, lse, _ = causal_each(q, keys[0], values[0], packing)

        def by_head(x: Tensor) -> Tensor:
            return x.repeat_interleave(heads // x.shape[2], dim=2).float()

        scores = [lse.detach().view(batch, heads, length).mT]
        scores += [(q.float() * by_head(k)).sum(dim=-1) * dim**-0.5 for k in keys[1:]]
        parts = torch.stack([out.float(), *map(by_head, values[1:])])
        merged = (torch.stack(scores).softmax(dim=0)[..., None] * parts).sum(dim=0)
        alive = F.pad(alive != 0, (0, length - alive.shape[1]))
        return merged.where(alive[..., None, None], 0).to(q.dtype)
