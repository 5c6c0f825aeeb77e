"""A matrix product of BF16 activations and NVFP4 weights that are never unpacked to memory.

This file launches the kernels. `w4a16_kernels` says how they work, and `w4a16_tiles` sizes them.
"""

import math
from functools import lru_cache
from typing import Any

import torch
import triton
from jaxtyping import BFloat16
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from helpers.checkpoints.fp4 import NVFP4
from helpers.performance.launcher import ALIGNMENT, Launcher
from helpers.runtime import gpu
from helpers.runtime.interpreter import require_interpreter
from helpers.systems.deepseek_v4 import w4a16_kernels as kernels
from helpers.systems.deepseek_v4.w4a16_tiles import (
    TILES,
    WIDE_TILE_BYTES,
    WIDE_TILES,
    Product,
    Tile,
    best_parts,
)


def nvfp4_matmul(
    x: BFloat16[Tensor, "*tokens columns"], weight: NVFP4
) -> BFloat16[Tensor, "*tokens rows"]:
    """`x @ weight.T`, summed in float32. The gradient of `x` dequantises the weight, so it is slow.

    The same call gives the same bits, but another number of tokens may cut the sum differently.
    On a CPU it runs under Triton's interpreter, and also takes float32. Under `torch.compile` it is
    the custom operator `casebook::nvfp4_matmul`.
    """
    if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()):
        return _operator(x, weight.codes, weight.scales, weight.global_scale)
    return _multiply(x, weight)


def _multiply(x: Tensor, weight: NVFP4) -> Tensor:
    device = x.device
    if not device == weight.codes.device == weight.scales.device == weight.global_scale.device:
        raise ValueError(f"x is on {device}, but the weight is not; use weight.to(x.device)")
    on_card = x.is_cuda
    plans, result_shape = _plans_for(x.shape, x.dtype, weight.shape, device, on_card)
    if not plans:
        return x.new_zeros(result_shape)
    # The interpreter is wrong in bfloat16.
    given = x.contiguous() if on_card else x.float().contiguous()
    out = given.new_empty(*result_shape)
    if len(plans) == 1:
        plans[0](given, weight, out)
    else:
        counts = [plan.tokens for plan in plans]
        xs, outs = (t.flatten(0, -2).split(counts) for t in (given, out))
        for plan, some, theirs in zip(plans, xs, outs, strict=True):
            plan(some, weight, theirs)
    return out if on_card else out.to(x.dtype)


# Only compiled code and autograd go through the operator: a plain call would pay for its dispatch.
@torch.library.custom_op("casebook::nvfp4_matmul", mutates_args=())
def _operator(x: Tensor, codes: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    return _multiply(x, NVFP4(codes, scales, global_scale))


@_operator.register_fake
def _result_of(x: Tensor, codes: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[0])


def _save_weight(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    grad_input = grad_output.float() @ NVFP4(*ctx.saved_tensors).decode()
    return grad_input.to(grad_output.dtype), None, None, None


_operator.register_autograd(_backward, setup_context=_save_weight)


class Plan:
    """The launches for so many tokens and one shape of the weight. It holds no tensor."""

    def __init__(
        self,
        tokens: int,
        weight_shape: tuple[int, int],
        tile: Tile,
        pieces: int,
        on_card: bool,
        hopper: bool,
    ) -> None:
        rows, columns = weight_shape
        across, down = triton.cdiv(rows, tile.rows), triton.cdiv(tokens, tile.tokens)
        steps, size = triton.cdiv(columns, tile.depth), tokens * rows
        self.tokens, self.partial_sums = tokens, pieces * size
        self.padded_shape = down * tile.tokens, steps * tile.depth
        self.blocks = [[n, tile.depth] for n in tile.counts if n and hopper and tile.regrouped]
        # The hardware copies only rows that begin at an aligned address.
        aligned = columns // 2 % ALIGNMENT == 0
        self.word_block = [tile.rows, tile.depth // 4] if self.blocks and aligned else None
        x_size = math.prod(self.padded_shape) if tile.regrouped else tokens * columns
        if max(x_size, rows * columns // 2, pieces * size) >= 2**31:
            raise ValueError(
                "the kernel's offsets are 32-bit: each tensor must have under 2**31 values"
            )

        def launcher(*arguments: Any, **options: Any) -> Launcher:
            return Launcher(*arguments, hopper, launch_pdl=hopper, **options)

        self.regroup = self.add_up = None
        if tile.regrouped:
            # The interpreter's time goes by the number of programs.
            each = 8 if on_card else math.gcd(*tile.counts)
            grid = down * tile.tokens // each, steps
            self.regroup = launcher(kernels.regroup, grid, tokens, columns, each, tile.depth)
        self.multiply = launcher(
            *(kernels.partial_sums, (pieces * across, down), tokens, pieces, rows, columns),
            *(*tile.counts, tile.rows, tile.depth, tile.stages, tile.regrouped, on_card),
            num_warps=tile.warps,
        )
        if pieces > 1:
            self.add_up = launcher(kernels.add_up, (triton.cdiv(size, 512),), size, pieces, 512)

    def __call__(self, x: Tensor, weight: NVFP4, out: Tensor) -> None:
        """Fill `out`. It and `x` are contiguous."""
        codes, scales = weight.codes.contiguous(), weight.scales.contiguous()
        scale = weight.global_scale
        sums = scale.new_empty(self.partial_sums) if self.add_up else out  # in float32
        if self.regroup or not self.multiply.again(sums, x, x, codes, scales, scale):
            words, bits = self._words(codes), scales.view(torch.uint8)
            self.multiply(sums, *self._sources(x), words, bits, scale)
        if self.add_up and not self.add_up.again(sums, out):
            self.add_up(sums, out)

    def _sources(self, x: Tensor) -> list[Any]:
        if self.regroup:
            given, x = x, x.new_empty(*self.padded_shape)
            if not self.regroup.again(given, x):
                self.regroup(given, x)
        described = [TensorDescriptor.from_tensor(x, block) for block in self.blocks]
        return [*described, x, x][:2]

    def _words(self, codes: Tensor) -> Any:
        words = codes.view(torch.int16)
        if self.word_block and words.data_ptr() % ALIGNMENT == 0:
            return TensorDescriptor.from_tensor(words, self.word_block)
        return words


@lru_cache(maxsize=1024)  # a plan takes the host longer to make than the GPU to carry out
def _plans_for(
    shape: torch.Size,
    dtype: torch.dtype,
    weight_shape: tuple[int, int],
    device: torch.device,
    on_card: bool,
) -> tuple[list[Plan], tuple[int, ...]]:
    rows, columns = weight_shape
    if not shape or shape[-1] != columns:
        raise ValueError(f"x is {list(shape)}, but the weight has {columns} columns")
    if dtype != torch.bfloat16 and (on_card or dtype != torch.float32):
        raise ValueError(f"x must be bfloat16, not {dtype}")
    if not on_card:
        require_interpreter()
    cores, tiles = _resources(device) if on_card else (2, TILES + WIDE_TILES)
    product = Product(math.prod(shape[:-1]), rows, columns, cores)
    parts = best_parts(product, tiles) if all(product) else []
    hopper = on_card and gpu.is_hopper(device)
    plans = [Plan(p.tokens, weight_shape, p.tile, p.pieces, on_card, hopper) for p in parts]
    return plans, (*shape[:-1], rows)


def _resources(device: torch.device) -> tuple[int, tuple[Tile, ...]]:
    """A card's multiprocessors, and the tiles that fit in its shared memory."""
    if newer := gpu.too_old(device):
        raise RuntimeError(f"nvfp4_matmul needs {newer}")
    card: Any = torch.cuda.get_device_properties(device)
    roomy = card.shared_memory_per_block_optin >= WIDE_TILE_BYTES
    return card.multi_processor_count, TILES + WIDE_TILES if roomy else TILES
