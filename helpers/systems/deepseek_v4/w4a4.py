"""NVFP4 weights times NVFP4 activations: native on Blackwell, and emulated anywhere."""

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import BFloat16, Float, Float32, Shaped
from torch import Tensor

from helpers.checkpoints.fp4 import NVFP4, encode


def has_fp4_units() -> bool:
    """Return whether the GPU has FP4 tensor cores."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 10


def swizzle(scales: Shaped[Tensor, "rows blocks"]) -> Shaped[Tensor, " padded"]:
    """Return block scales in Blackwell's layout: 128 x 4 tiles, their rows 32 apart."""
    rows, blocks = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -blocks % 4, 0, -rows % 128))
    order = "(down quarter row) (across block) -> (down across row quarter block)"
    return rearrange(padded, order, quarter=4, row=32, block=4).view(scales.dtype)


def w4a4_matmul(
    x: Float[Tensor, "tokens columns"], weight: NVFP4, input_scale: Float32[Tensor, ""]
) -> BFloat16[Tensor, "tokens rows"]:
    """Return `x @ weight.T` from FP4 tensor cores. `input_scale` is the global scale of `x`."""
    if not has_fp4_units():
        raise RuntimeError("W4A4 needs a Blackwell GPU; use nvfp4_matmul or w4a4_emulated")
    a = encode(x, input_scale)
    recipe = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    layout = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]
    return F.scaled_mm(
        a.codes.view(torch.float4_e2m1fn_x2),
        weight.codes.view(torch.float4_e2m1fn_x2).T,
        scale_a=[swizzle(a.scales), a.global_scale.reshape(1)],
        scale_recipe_a=recipe,
        scale_b=[swizzle(weight.scales), weight.global_scale.reshape(1)],
        scale_recipe_b=recipe,
        swizzle_a=layout,
        swizzle_b=layout,
        output_dtype=torch.bfloat16,
    )


def w4a4_emulated(
    x: Float[Tensor, "tokens columns"], weight: NVFP4, input_scale: Float32[Tensor, ""]
) -> BFloat16[Tensor, "tokens rows"]:
    """Return what `w4a4_matmul` should, up to the reduction order in float32."""
    return (encode(x, input_scale).decode() @ weight.decode().T).bfloat16()
