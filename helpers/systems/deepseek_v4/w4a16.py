"""A matrix product of BF16 activations and NVFP4 weights that are never unpacked to memory.

With few tokens, a product is bound by reading the weights, so fewer bytes mean less time, provided
that decoding keeps up. Three things make it do so:

- The weights are the product's left operand, which tensor cores take straight from registers.
- A 16-bit word holds four codes. Taking code j of every word gives a tile in the words' own layout,
  so there are four products, each with every fourth activation, and no data moves between threads.
- Decoding is a few integer instructions on two words at once, with no table.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from jaxtyping import BFloat16
from torch import Tensor

from helpers import cards
from helpers.checkpoints.fp4 import NVFP4

DEPTH = 256  # columns in one step of the loop


class Tile(NamedTuple):
    """A program's tokens and weight rows, its warps, and how many fit on one multiprocessor."""

    tokens: int
    rows: int
    warps: int
    resident: int


TILES = (Tile(8, 64, 2, 6), Tile(16, 128, 4, 3), Tile(32, 128, 4, 2))
# This one is for data-centre cards. RTX 30, 40 and 50 cards give a program only 99 KiB of shared
# memory, and it needs 100 or more.
WIDE_TILE, WIDE_TILE_BYTES = Tile(64, 128, 8, 1), 160 * 1024


def nvfp4_matmul(
    x: BFloat16[Tensor, "*tokens columns"], weight: NVFP4
) -> BFloat16[Tensor, "*tokens rows"]:
    """`x @ weight.T`, summed in float32. For inference: it has no gradient.

    The same call gives the same bits, but another number of tokens may cut the sum differently.
    On a CPU it runs under Triton's interpreter, and also takes float32.
    """
    rows, columns = weight.shape
    _check(x, weight)
    flat = x.reshape(-1, columns).contiguous()
    tokens = len(flat)
    if tokens == 0:
        return x.new_empty(*x.shape[:-1], rows)
    cores, tiles = _resources(x.device) if x.is_cuda else (2, (*TILES, WIDE_TILE))
    tile = next((tile for tile in tiles if tokens <= tile.tokens), tiles[-1])
    across, down = triton.cdiv(rows, tile.rows), triton.cdiv(tokens, tile.tokens)
    # Cut each sum into as many pieces as fill the card exactly once.
    pieces = max(1, min(cores * tile.resident // (across * down), triton.cdiv(columns, DEPTH), 16))

    flat = flat if x.is_cuda else flat.float()  # the interpreter is wrong in bfloat16
    partial = flat.new_empty(pieces, tokens, rows, dtype=torch.float32)
    out = flat.new_empty(*x.shape[:-1], rows)
    words = weight.codes.contiguous().view(torch.int16)
    scales = weight.scales.contiguous().view(torch.uint8)
    with torch.cuda.device_of(x):
        _partial_sums[pieces * across, down](
            *(flat, words, scales, partial, tokens, pieces, rows, columns),
            *(tile.tokens, tile.rows, DEPTH, x.is_cuda),
            num_warps=tile.warps,
        )
        size = out.numel()
        _add_up[(triton.cdiv(size, 512),)](partial, weight.global_scale, out, size, pieces, 512)
    return out.to(x.dtype)


def _resources(device: torch.device) -> tuple[int, tuple[Tile, ...]]:
    """A card's multiprocessors, and the tiles that fit in its shared memory."""
    if newer := cards.too_old(device):
        raise RuntimeError(f"nvfp4_matmul needs {newer}")
    card: Any = torch.cuda.get_device_properties(device)
    roomy = card.shared_memory_per_block_optin >= WIDE_TILE_BYTES
    return card.multi_processor_count, (*TILES, WIDE_TILE) if roomy else TILES


def _check(x: Tensor, weight: NVFP4) -> None:
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x is {list(x.shape)}, but the weight has {weight.shape[1]} columns")
    if x.dtype != torch.bfloat16 and (x.is_cuda or x.dtype != torch.float32):
        raise ValueError(f"x must be bfloat16, not {x.dtype}")
    if any(t.device != x.device for t in (weight.codes, weight.scales, weight.global_scale)):
        raise ValueError(f"x is on {x.device}, but the weight is not; use weight.to(x.device)")
    if max(x.numel(), weight.codes.numel(), x.numel() // x.shape[-1] * weight.shape[0]) >= 2**31:
        raise ValueError(
            "the kernel's offsets are 32-bit: each tensor must have under 2**31 values"
        )
    if not x.is_cuda and isinstance(tl.sum, triton.JITFunction):
        raise RuntimeError("on a CPU, set TRITON_INTERPRET=1 before Triton is first imported")


@triton.jit
def _decode(words: tl.tensor, scales: tl.tensor) -> tuple[tl.tensor, ...]:
    """The four codes of each word, times `scales` and 2**-126, as four BF16 tiles."""
    # One multiplication copies a code to two places. The mask then keeps the sign from one copy
    # and the other three bits from the second, just where BF16 has its sign and lowest exponents.
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 a, b, c, d, high, zero;
        mov.b32 zero, 0x80008000;
        shr.u32 high, $4, 8;
        and.b32 a, $4,   0x000F000F;  mul.lo.u32 a, a, 0x1040;  and.b32 a, a, 0x81C081C0;
        and.b32 b, $4,   0x00F000F0;  mul.lo.u32 b, b, 0x0104;  and.b32 b, b, 0x81C081C0;
        and.b32 c, high, 0x000F000F;  mul.lo.u32 c, c, 0x1040;  and.b32 c, c, 0x81C081C0;
        and.b32 d, high, 0x00F000F0;  mul.lo.u32 d, d, 0x0104;  and.b32 d, d, 0x81C081C0;
        fma.rn.bf16x2 a, a, $5, zero;  fma.rn.bf16x2 b, b, $5, zero;
        fma.rn.bf16x2 c, c, $5, zero;  fma.rn.bf16x2 d, d, $5, zero;
        mov.b32 $0, a;  mov.b32 $1, b;  mov.b32 $2, c;  mov.b32 $3, d;
        }""",
        constraints="=r,=r,=r,=r,r,r",
        args=[words, scales.to(tl.bfloat16)],
        dtype=(tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=2,
    )


@triton.jit
def _decode_one(words: tl.tensor, scales: tl.tensor, which: tl.constexpr) -> tl.tensor:
    """The same trick without assembly, for the interpreter. Float32 is BF16 with 16 more bits."""
    code = (words.to(tl.int32) >> (4 * which)) & 0xF
    return (((code * 0x1040) & 0x81C0) << 16).to(tl.float32, bitcast=True) * scales


@triton.jit(do_not_specialize=["tokens", "pieces"])
def _partial_sums(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    tokens: tl.tensor,
    pieces: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS_EACH: tl.constexpr,
    ROWS_EACH: tl.constexpr,
    DEPTH: tl.constexpr,
    ASSEMBLY: tl.constexpr,
) -> None:
    """One piece of the sums for a tile of rows and tokens, 256 times too small."""
    piece = tl.program_id(0) % pieces
    row = tl.program_id(0) // pieces * ROWS_EACH + tl.arange(0, ROWS_EACH)[:, None]
    token = tl.program_id(1) * TOKENS_EACH + tl.arange(0, TOKENS_EACH)
    read_row = row if ROWS % ROWS_EACH == 0 else tl.minimum(row, ROWS - 1)
    WHOLE: tl.constexpr = COLUMNS % DEPTH == 0
    total = tl.zeros((ROWS_EACH, TOKENS_EACH), tl.float32)
    for step in tl.range(piece, tl.cdiv(COLUMNS, DEPTH), pieces, num_stages=3):
        word = step * (DEPTH // 4) + tl.arange(0, DEPTH // 4)[None, :]
        block = step * (DEPTH // 16) + tl.arange(0, DEPTH // 16)[None, :]
        column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        words = tl.load(
            words_ptr + read_row * (COLUMNS // 4) + word, (word < COLUMNS // 4) | WHOLE, 0
        )
        bits = tl.load(
            scales_ptr + read_row * (COLUMNS // 16) + block, (block < COLUMNS // 16) | WHOLE, 0
        )
        live = (token[:, None] < tokens) & ((column < COLUMNS) | WHOLE)
        x = tl.load(x_ptr + token[:, None] * COLUMNS + column, live, 0.0)

        # E4M3 bits moved into a float16 read as 2**-8 of their value. 2**126 makes up for _decode.
        scales = (bits.to(tl.uint16) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**126
        scales = tl.broadcast_to(scales[:, :, None], (ROWS_EACH, DEPTH // 16, 4))
        scales = scales.reshape(ROWS_EACH, DEPTH // 4)
        if ASSEMBLY:
            w0, w1, w2, w3 = _decode(words, scales)
        else:
            w0, w1 = _decode_one(words, scales, 0), _decode_one(words, scales, 1)
            w2, w3 = _decode_one(words, scales, 2), _decode_one(words, scales, 3)
        even, odd = tl.split(x.reshape(TOKENS_EACH, DEPTH // 4, 2, 2))
        x0, x2 = tl.split(even)
        x1, x3 = tl.split(odd)
        total = tl.dot(w0, tl.trans(x0), total)
        total = tl.dot(w1, tl.trans(x1), total)
        total = tl.dot(w2, tl.trans(x2), total)
        total = tl.dot(w3, tl.trans(x3), total)
    place = (piece * tokens + token[None, :]) * ROWS + row
    tl.store(partial_ptr + place, total, (token[None, :] < tokens) & (row < ROWS))


@triton.jit
def _add_up(
    partial_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add the pieces in a fixed order. Atomic additions would give other bits on each call."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for piece in tl.static_range(PIECES):
        total += tl.load(partial_ptr + piece * size + index, index < size)
    tl.store(out_ptr + index, total * (256 * tl.load(global_scale_ptr)), index < size)
