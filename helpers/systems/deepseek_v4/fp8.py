"""Block-wise FP8, as DeepSeek uses it: activations in runs of 128, weights in 128 x 128 tiles."""

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import BFloat16, Float, Float32
from torch import Tensor

from helpers.runtime import gpu

BLOCK = 128
FP8 = torch.float8_e4m3fn


def quantise(
    values: Float[Tensor, "rows columns"], height: int = 1
) -> tuple[Float[Tensor, "rows columns"], Float32[Tensor, "down across"]]:
    """Return FP8 values, and the scale of each block of `height` rows and 128 columns."""
    rows, columns = values.shape
    padded = F.pad(values.float(), (0, -columns % BLOCK, 0, -rows % height))
    blocks = rearrange(padded, "(down h) (across w) -> down h across w", h=height, w=BLOCK)
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(min=1e-20) / torch.finfo(FP8).max
    scaled = (blocks / scales).reshape(padded.shape)[:rows, :columns]
    return scaled.to(FP8), scales[:, 0, :, 0]


def has_block_fp8(device: torch.device) -> bool:
    """Return whether torch has block-wise FP8 matmuls: on Hopper, with cuBLASLt 12.9 or later."""
    hopper = device.type == "cuda" and gpu.is_hopper(device)
    return hopper and tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


def block_matmul(
    x: Float[Tensor, "tokens columns"],
    x_scales: Float32[Tensor, "tokens across"],
    weight: Float[Tensor, "rows columns"],
    weight_scales: Float32[Tensor, "down across"],
) -> BFloat16[Tensor, "tokens rows"]:
    """Return `x @ weight.T` from FP8 tensor cores, or else emulated in float32."""
    (tokens, columns), rows = x.shape, len(weight)
    if not has_block_fp8(x.device):
        if weight.dtype != FP8:
            raise RuntimeError(f"the emulated FP8 matmul needs an FP8 weight, not {weight.dtype}")
        a = x.float() * x_scales.repeat_interleave(BLOCK, 1)[:, :columns]
        tiles = weight_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        return (a @ (weight.float() * tiles[:rows, :columns]).T).bfloat16()
    # cuBLAS wants whole tiles, tokens and scales in fours, and the scales column by column.
    x, weight = _padded(x, 4, 4 * BLOCK), _padded(weight, BLOCK, 4 * BLOCK)
    x_scales, weight_scales = _padded(x_scales, 4, 4), _padded(weight_scales, 1, 4)
    by_column = x_scales.T.contiguous().T
    out = torch._scaled_mm(x, weight.T, by_column, weight_scales.T, out_dtype=torch.bfloat16)
    return out[:tokens, :rows]


def grouped_matmul(
    x: Float[Tensor, "tokens groups columns"],
    weight: Float[Tensor, "groups*rows columns"],
    weight_scales: Float32[Tensor, "down across"],
) -> BFloat16[Tensor, "tokens groups*rows"]:
    """Quantise each group of `x`, and multiply it by its own rows of an FP8 weight."""
    groups = x.shape[1]
    if len(weight) % (groups * BLOCK):
        raise ValueError(f"{len(weight)} rows are not {groups} groups of whole 128-row tiles")
    parts = zip(x.unbind(1), weight.chunk(groups), weight_scales.chunk(groups), strict=True)
    return torch.cat([block_matmul(*quantise(part), w, s) for part, w, s in parts], dim=1)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Return the matrix padded with zeros to multiples of `rows` and `columns`."""
    height, width = matrix.shape
    if height % rows == width % columns == 0:
        return matrix.contiguous()
    raw = matrix.contiguous().view(torch.uint8)
    return F.pad(raw, (0, -width % columns * matrix.itemsize, 0, -height % rows)).view(matrix.dtype)
