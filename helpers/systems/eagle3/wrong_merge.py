"""A planted fault, to train with: the merge whose gradients are wrong."""

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.systems.eagle3.attend import Keys, Step, pad
from helpers.systems.eagle3.attention import Eagle3Attention
from helpers.systems.eagle3.rope import rope
from helpers.systems.eagle3.triangle import causal_each


class WrongMerge(Eagle3Attention):
    """It gives the same outputs, but no gradient flows through the triangle's log-sum-exp."""

    @staticmethod
    def _attend(q: Tensor, k: Tensor, v: Tensor, step: Step, cache: list[list[Tensor]]) -> Tensor:
        q, k = (rope(x, step.positions, step.frequencies, step.padded) for x in (q, k))
        keys, values = Keys([*cache[0], k], step.packing), [*cache[1], pad(v, step.padded)]
        cache[:] = keys, values
        batch, length, heads, dim = q.shape
        out, lse, _ = causal_each(q, keys[0], values[0], step.packing)

        def by_head(x: Tensor) -> Tensor:
            return x.repeat_interleave(heads // x.shape[2], dim=2).float()

        scores = [lse.detach().view(batch, heads, length).mT]
        scores += [(q.float() * by_head(k)).sum(dim=-1) * dim**-0.5 for k in keys[1:]]
        parts = torch.stack([out.float(), *map(by_head, values[1:])])
        merged = (torch.stack(scores).softmax(dim=0)[..., None] * parts).sum(dim=0)
        alive = F.pad(step.alive != 0, (0, length - step.alive.shape[1]))
        return merged.where(alive[..., None, None], 0).to(q.dtype)
