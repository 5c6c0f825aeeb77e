"""A matrix product of BF16 activations and NVFP4 weights that are never unpacked to memory.

This file chooses the tiles and launches the kernels. `w4a16_kernels` says how those work.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from jaxtyping import BFloat16
from torch import Tensor

from helpers import cards
from helpers.checkpoints.fp4 import NVFP4
from helpers.interpreter import require_interpreter
from helpers.performance.launcher import Launcher
from helpers.systems.deepseek_v4 import w4a16_kernels as kernels

DEPTH = 256  # columns in one step of the loop
MOST_PIECES = 16
START_AND_STORE = 512  # what a program costs outside its loop, as so many columns; an estimate


class Tile(NamedTuple):
    """A program's tokens and weight rows, its warps, and how many fit on one multiprocessor."""

    tokens: int
    rows: int
    warps: int
    resident: int
    depth: int = DEPTH
    stages: int = 3  # steps that are on their way from memory at once
    regrouped: bool = False  # a kernel of its own sorts the activations first


TILES = (Tile(8, 64, 2, 6), Tile(16, 128, 4, 3), Tile(32, 128, 4, 2))
# This one is for data-centre cards. RTX 30, 40 and 50 cards give a program only 99 KiB of shared
# memory, and it needs 100 or more.
WIDE_TILE, WIDE_TILE_BYTES = Tile(64, 128, 8, 1), 160 * 1024


def nvfp4_matmul(
    x: BFloat16[Tensor, "*tokens columns"], weight: NVFP4
) -> BFloat16[Tensor, "*tokens rows"]:
    """`x @ weight.T`, summed in float32. For inference: it has no gradient.

    The same call gives the same bits, but another number of tokens may cut the sum differently.
    On a CPU it runs under Triton's interpreter, and also takes float32. Under `torch.compile` it is
    the custom operator `casebook::nvfp4_matmul`.
    """
    if torch.compiler.is_compiling():
        return _operator(x.detach(), weight.codes, weight.scales, weight.global_scale)
    return _multiply(x, weight)


def _multiply(x: Tensor, weight: NVFP4) -> Tensor:
    device = x.device
    if not device == weight.codes.device == weight.scales.device == weight.global_scale.device:
        raise ValueError(f"x is on {device}, but the weight is not; use weight.to(x.device)")
    return _plan_for(x.shape, x.dtype, weight.shape, device, x.is_cuda)(x, weight)


# Only compiled code goes through the operator, since a plain call would pay for its dispatch.
@torch.library.custom_op("casebook::nvfp4_matmul", mutates_args=())
def _operator(x: Tensor, codes: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    return _multiply(x, NVFP4(codes, scales, global_scale))


@_operator.register_fake
def _result_of(x: Tensor, codes: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[0])


class Plan:
    """The launches for one shape of x and of the weight, with one tile. It holds no tensor."""

    def __init__(
        self, shape: tuple[int, ...], rows: int, tile: Tile, cores: int, on_card: bool
    ) -> None:
        tokens, columns = math.prod(shape[:-1]), shape[-1]
        across, down = triton.cdiv(rows, tile.rows), triton.cdiv(tokens, tile.tokens)
        steps, size = triton.cdiv(columns, tile.depth), tokens * rows
        pieces = _pieces(across * down, steps, tile, cores)
        self.on_card, self.idle = on_card, size * columns == 0
        self.out_shape, self.partial_shape = (*shape[:-1], rows), (pieces, tokens, rows)
        self.padded_shape = down * tile.tokens, steps * tile.depth
        x_size = math.prod(self.padded_shape if tile.regrouped else shape)
        if max(x_size, rows * columns // 2, pieces * size) >= 2**31:
            raise ValueError(
                "the kernel's offsets are 32-bit: each tensor must have under 2**31 values"
            )

        self.regroup = self.add_up = None
        if tile.regrouped:
            each = 8 if on_card else tile.tokens  # the interpreter's time goes by the programs
            grid = down * tile.tokens // each, steps
            self.regroup = Launcher(kernels.regroup, grid, tokens, columns, each, tile.depth)
        self.multiply = Launcher(
            *(kernels.partial_sums, (pieces * across, down), tokens, pieces, rows, columns),
            *(tile.tokens, tile.rows, tile.depth, tile.stages, tile.regrouped, on_card),
            num_warps=tile.warps,
        )
        if pieces > 1:
            self.add_up = Launcher(kernels.add_up, (triton.cdiv(size, 512),), size, pieces, 512)

    def __call__(self, x: Tensor, weight: NVFP4) -> Tensor:
        if self.idle:
            return x.new_zeros(self.out_shape)
        # The interpreter is wrong in bfloat16.
        given = x.contiguous() if self.on_card else x.float().contiguous()
        if self.regroup:
            unsorted, given = given, given.new_empty(self.padded_shape)
            self.regroup(unsorted, given)
        words = weight.codes.contiguous().view(torch.int16)
        scales = weight.scales.contiguous().view(torch.uint8)
        out = given.new_empty(self.out_shape)
        if self.add_up:
            partial = given.new_empty(self.partial_shape, dtype=torch.float32)
            self.multiply(given, words, scales, weight.global_scale, partial)
            self.add_up(partial, out)
        else:
            self.multiply(given, words, scales, weight.global_scale, out)
        return out if self.on_card else out.to(x.dtype)


def _pieces(tiles: int, steps: int, tile: Tile, cores: int) -> int:
    """Into how many pieces to cut each sum, so that the card's last round of programs is full."""

    def cost(pieces: int) -> int:
        rounds = math.ceil(tiles * pieces / (cores * tile.resident))
        return rounds * (math.ceil(steps / pieces) * tile.depth + START_AND_STORE)

    return min(range(1, min(steps, MOST_PIECES) + 1), key=cost, default=1)


@lru_cache(maxsize=1024)  # a plan takes the host longer to make than the GPU to carry out
def _plan_for(
    shape: torch.Size,
    dtype: torch.dtype,
    weight_shape: tuple[int, int],
    device: torch.device,
    on_card: bool,
) -> Plan:
    rows, columns = weight_shape
    if not shape or shape[-1] != columns:
        raise ValueError(f"x is {list(shape)}, but the weight has {columns} columns")
    if dtype != torch.bfloat16 and (on_card or dtype != torch.float32):
        raise ValueError(f"x must be bfloat16, not {dtype}")
    if not on_card:
        require_interpreter()
    cores, tiles = _resources(device) if on_card else (2, (*TILES, WIDE_TILE))
    tile = next((tile for tile in tiles if math.prod(shape[:-1]) <= tile.tokens), tiles[-1])
    return Plan(shape, rows, tile, cores, on_card)


def _resources(device: torch.device) -> tuple[int, tuple[Tile, ...]]:
    """A card's multiprocessors, and the tiles that fit in its shared memory."""
    if newer := cards.too_old(device):
        raise RuntimeError(f"nvfp4_matmul needs {newer}")
    card: Any = torch.cuda.get_device_properties(device)
    roomy = card.shared_memory_per_block_optin >= WIDE_TILE_BYTES
    return card.multi_processor_count, (*TILES, WIDE_TILE) if roomy else TILES
