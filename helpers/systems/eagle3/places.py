"""Each token's position at a step, and how many tokens of each sequence are still live.

PyTorch would launch six kernels for this. At a few hundred tokens the GPU waits for every launch.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from helpers.performance.launcher import Launcher


def places(
    x: Float[Tensor, "batch length width"],
    mask: Shaped[Tensor, "batch length"] | None,
    ids: Int[Tensor, "#batch length"] | None,
    step: int,
) -> tuple[Int[Tensor, "batch length"], Int[Tensor, " batch"]]:
    """`ids + step`, and the count of each row's real tokens less `step`.

    With no `ids` the tokens count from 0, and with no mask every token is live.
    """
    shape, device = x.shape[:2], x.device
    positions = x.new_empty(shape, dtype=torch.long if ids is None else ids.dtype)
    live = x.new_empty(shape[:1], dtype=torch.long)
    launch = _launcher(shape, step, mask is not None, ids is not None)
    mask = live if mask is None else mask.to(device).contiguous()  # what is absent is not read
    ids = live if ids is None else ids.to(device).expand(shape).contiguous()
    launch(positions, live, mask, ids)
    return positions, live


@lru_cache(maxsize=1024)
def _launcher(shape: torch.Size, step: int, has_mask: bool, has_ids: bool) -> Launcher:
    return Launcher(_count, shape[:1], shape[1], step, has_mask, has_ids, 1024)


@triton.jit(do_not_specialize=["length", "step"])
def _count(
    positions_ptr: tl.tensor,
    live_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    length: tl.tensor,
    step: tl.tensor,
    HAS_MASK: tl.constexpr,
    HAS_IDS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * length
    real = tl.zeros((TOKENS,), tl.int32)
    for first in range(0, length, TOKENS):
        token = first + tl.arange(0, TOKENS)
        ids = tl.load(ids_ptr + row + token, token < length) if HAS_IDS else token
        tl.store(positions_ptr + row + token, ids + step, token < length)
        if HAS_MASK:
            real += (tl.load(mask_ptr + row + token, token < length, 0) != 0).to(tl.int32)
    tl.store(live_ptr + tl.program_id(0), tl.sum(real) - step if HAS_MASK else length)
