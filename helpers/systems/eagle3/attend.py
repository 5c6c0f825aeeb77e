"""One step of EAGLE-3's attention, from the projections' results, as one node for autograd.

At a few hundred tokens the GPU waits for the host, and each node, allocation and launch counts.
"""

from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Float32, Int, Shaped
from torch import Tensor

from helpers.systems.eagle3 import diagonals, rope
from helpers.systems.eagle3.ragged import Packing
from helpers.systems.eagle3.triangle import causal_each


@dataclass
class Step:
    """What a step needs beside its own queries, keys and values."""

    positions: Int[Tensor, "batch length"]
    frequencies: Float32[Tensor, " pairs"]
    alive: Shaped[Tensor, "batch fewer"]
    padded: int
    packing: Packing | None


class Keys(list[Tensor]):
    """The keys of each step so far, and how their tokens are laid out.

    `link` stands for all the keys and values in the autograd graph, and holds no data. Its gradient
    is one buffer, which each step adds to and hands on. With an edge to each earlier key and value,
    seven steps would launch 42 additions.
    """

    def __init__(self, keys: list[Tensor], packing: Packing | None) -> None:
        super().__init__(keys)
        self.packing = packing
        self.unpadded_mask: Tensor | None = None  # the batch's mask, if it is known to be all ones
        self.link: Float[Tensor, "steps 2 batch padded kv_heads dim"] | None = None
        self.linked: list[Tensor] = []


def attend(q: Tensor, k: Tensor, v: Tensor, step: Step, cache: list[list[Tensor]]) -> Tensor:
    """Turn `q` and `k`, add `k` and `v` to the cache, and attend to all that it then holds."""
    keys, values = cache
    v = pad(v, step.padded)
    out, k, link = _Attend.apply(q, k, v, _link_to(keys, values), keys, values, step)
    keys, values = Keys([*keys, k], step.packing), [*values, v]
    keys.link, keys.linked = link, keys + values
    cache[:] = keys, values
    return out


def pad(v: Tensor, padded: int) -> Tensor:
    return v if v.shape[1] == padded else F.pad(v, (0, 0, 0, 0, 0, padded - v.shape[1]))


def _link_to(keys: list[Tensor], values: list[Tensor]) -> Tensor | None:
    held = [*keys, *values]
    linked = keys.linked if isinstance(keys, Keys) else []
    if held and (len(held) != len(linked) or not all(map(is_, held, linked))):
        # The caller has copied or changed the cache, so the link must really be made of it.
        return torch.stack([torch.stack(keys), torch.stack(values)], dim=1)
    return keys.link if held and isinstance(keys, Keys) else None


def merged(q: Tensor, keys: list[Tensor], values: list[Tensor], step: Step) -> tuple[Any, ...]:
    out, lse, causal_backward = causal_each(q, keys[0], values[0], step.packing)
    # This overwrites out and lse, so it is the merged ones that the backward pass gets.
    diagonals.merge_where(q, keys, values, out, lse, step.alive)

    def backward(
        d_out: Tensor, sums: Tensor, q: Tensor, out: Tensor, lse: Tensor, *cached: Tensor
    ) -> Tensor:
        keys, values = cached[: len(cached) // 2], cached[len(cached) // 2 :]
        # Given the merged out and lse, the causal backward gives the first step's true share.
        d_q, *d_first = causal_backward(d_out, q, keys[0], values[0], out, lse)
        diagonals.add_gradients(q, keys, values, out, lse, d_out, d_q, d_first, sums)
        return d_q

    return out, lse, backward


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        earlier: Tensor | None,
        keys: list[Tensor],
        values: list[Tensor],
        step: Step,
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k = rope.turn((q, k), step.positions, step.frequencies, step.padded, 1.0)
        q.requires_grad_(any(ctx.needs_input_grad))  # the choice of a kernel depends on it
        keys, values = ([_dense(t) for t in ts] for ts in ([*keys, k], [*values, v]))
        out, lse, ctx.merged_backward = merged(q, keys, values, step)
        ctx.save_for_backward(step.positions, step.frequencies, q, out, lse, *keys, *values)
        ctx.set_materialize_grads(False)
        ctx.shape = len(keys), 2, *k.shape
        return out, k, k.new_empty_strided(ctx.shape, [0] * 6)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Any, d_cached: Any, sums: Any) -> tuple[Tensor | None, ...]:
        positions, frequencies, q, *saved = ctx.saved_tensors
        d_out = torch.zeros_like(q) if d_out is None else _dense(d_out)
        sums = q.new_zeros(ctx.shape) if sums is None else _dense(sums)
        d_q = ctx.merged_backward(d_out, sums, q, *saved)
        d_k, d_v = sums[-1].unbind()
        d_k = d_k if d_cached is None else d_k + d_cached
        d_q, d_k = rope.turn((d_q, d_k), positions, frequencies, positions.shape[1], -1.0)
        return d_q, d_k, d_v, sums[:-1] if ctx.needs_input_grad[3] else None, None, None, None


def _dense(x: Tensor) -> Tensor:
    """The diagonals' kernels take no strides, and the fused ones load 16 bytes at a time."""
    return (
        x.contiguous() if x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    )
