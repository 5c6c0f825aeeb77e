"""Four-bit floats (E2M1): the NVFP4 encoder, and the decoder that NVFP4 and MXFP4 share.

A code is a sign bit and one of eight magnitudes. Two go in a byte, the even column in the low half.
"""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Float32, UInt8
from torch import Tensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
BLOCK = 16
LARGEST_SCALE, SMALLEST_SCALE = 448.0, 2.0**-9  # of E4M3
RANGE = MAGNITUDES[-1] * LARGEST_SCALE  # the largest value, in units of the global scale


@dataclass(frozen=True)
class NVFP4:
    """A matrix in which value = code x block scale x global scale."""

    codes: UInt8[Tensor, "rows columns/2"]
    scales: Float[Tensor, "rows columns/16"]
    global_scale: Float32[Tensor, ""]

    def __post_init__(self) -> None:
        found = self.codes.dtype, self.scales.dtype, self.global_scale.dtype
        if found != (torch.uint8, torch.float8_e4m3fn, torch.float32):
            raise ValueError(f"NVFP4 is uint8, float8_e4m3fn and float32, not {found}")
        codes, scales = list(self.codes.shape), list(self.scales.shape)
        if len(scales) != 2 or codes != [scales[0], scales[1] * 8] or self.global_scale.ndim:
            raise ValueError(f"codes {codes} need a scale for every 8 bytes and a scalar: {scales}")

    @property
    def shape(self) -> tuple[int, int]:
        rows, pairs = self.codes.shape
        return rows, 2 * pairs

    def to(self, device: str | torch.device) -> Self:
        return type(self)(*(t.to(device) for t in (self.codes, self.scales, self.global_scale)))

    def decode(self) -> Float32[Tensor, "rows columns"]:
        return decode(self.codes, self.scales.float() * self.global_scale)


def decode(
    codes: UInt8[Tensor, "*rows bytes"], scales: Float32[Tensor, "*rows blocks"]
) -> Float32[Tensor, "*rows columns"]:
    """Look each byte up in a table of 256 pairs, and multiply each block by its scale."""
    values = torch.tensor([*MAGNITUDES, *(-m for m in MAGNITUDES)], dtype=torch.float32)
    pairs = torch.cartesian_prod(values, values).flip(1).contiguous().view(torch.int64).flatten()
    pairs = pairs.to(codes.device)
    out = scales.new_empty(*codes.shape[:-1], 2 * codes.shape[-1])
    if out.numel() == 0:
        return out
    blocks = scales.numel()
    per_piece = blocks if codes.is_cuda else 1 << 14  # on a CPU, pieces that stay in the cache
    parts = (t.reshape(blocks, -1).split(per_piece) for t in (out, codes, scales))
    for result, packed, scale in zip(*parts, strict=True):
        torch.index_select(pairs, 0, packed.flatten().int(), out=result.view(torch.int64).view(-1))
        result *= scale
    return out


def encode(values: Float[Tensor, "rows columns"], global_scale: Tensor | None = None) -> NVFP4:
    """Quantise a matrix. Anything beyond the range of the caller's `global_scale` is clipped."""
    if values.ndim != 2 or values.shape[1] % BLOCK or values.numel() == 0:
        raise ValueError(
            f"NVFP4 needs a matrix with a multiple of 16 columns: {list(values.shape)}"
        )
    if global_scale is None:
        global_scale = calibrate(values)
    global_scale = global_scale.to(values.device, torch.float32).reshape(())
    pieces = values.detach().split(max(1, (1 << 22) // values.shape[1]))
    codes, scales = zip(*(_encode_rows(piece, global_scale) for piece in pieces), strict=True)
    return NVFP4(torch.cat(codes), torch.cat(scales), global_scale)


def calibrate(values: Float[Tensor, "..."]) -> Float32[Tensor, ""]:
    """Return the global scale at which the largest value takes the largest code and block scale."""
    largest = values.detach().abs().max().float()
    if not largest.isfinite():
        raise ValueError("NVFP4 cannot hold NaN or infinity")
    return (largest / RANGE).clamp(min=2.0**-100)


def nearest_code(values: Float[Tensor, "*shape"]) -> UInt8[Tensor, "*shape"]:
    """Round to the nearest E2M1 value, with ties to the even code."""
    size, codes = values.abs(), 8 * (values < 0).to(torch.uint8)
    for upper in range(1, 8):
        midpoint = (MAGNITUDES[upper - 1] + MAGNITUDES[upper]) / 2
        codes += size > midpoint if upper % 2 else size >= midpoint
    return codes


def _encode_rows(
    rows: Float[Tensor, "rows columns"], global_scale: Tensor
) -> tuple[Tensor, Tensor]:
    blocks = rows.float().unflatten(1, (-1, BLOCK))
    wanted = blocks.abs().amax(dim=-1) / (MAGNITUDES[-1] * global_scale)
    scales = wanted.clamp(SMALLEST_SCALE, LARGEST_SCALE).to(torch.float8_e4m3fn)
    codes = nearest_code(blocks / (scales.float() * global_scale)[..., None]).flatten(1)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales
