"""PyTorch's own INT4 weight-only matmul, as a baseline to time."""

from dataclasses import dataclass

import torch
from jaxtyping import BFloat16, Float
from torch import Tensor

GROUP = 64  # weights that share a 16-bit scale and offset: 4.5 bits a weight, as in NVFP4


@dataclass(frozen=True)
class Int4:
    """A matrix in which value = (code - 8) x scale + offset, packed for its device's kernel."""

    packed: Tensor
    scales_and_offsets: BFloat16[Tensor, "groups rows 2"]

    def matmul(self, x: BFloat16[Tensor, "tokens columns"]) -> BFloat16[Tensor, "tokens rows"]:
        """Return `x @ weight.T`."""
        on_cpu = x.device.type == "cpu"
        kernel = torch._weight_int4pack_mm_for_cpu if on_cpu else torch._weight_int4pack_mm
        return kernel(x, self.packed, GROUP, self.scales_and_offsets)


def to_int4(weight: Float[Tensor, "rows columns"]) -> Int4:
    """Quantise a weight, with the 16 codes spread evenly over each group's range."""
    if weight.ndim != 2 or weight.shape[0] % 16 or weight.shape[1] % 128:
        raise ValueError(f"the kernel takes whole tiles of 16 x 128, not {list(weight.shape)}")
    groups = weight.float().unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = ((high - low) / 15).clamp(min=2.0**-100)
    codes = ((groups - low) / scales).round().int().flatten(1)
    if weight.device.type == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    else:  # two codes a byte, the even column in the high half
        pairs = (codes[:, 0::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        packed = torch._convert_weight_to_int4pack(pairs, 8)
    both = torch.cat([scales, low + 8 * scales], dim=-1)
    return Int4(packed, both.transpose(0, 1).bfloat16().contiguous())
