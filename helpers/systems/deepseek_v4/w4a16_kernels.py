"""The Triton kernels of `nvfp4_matmul`.

With few tokens, a matmul is memory-bound on the weights, so fewer bytes mean less time, provided
that dequantising keeps up. Three things make it do so:

- The weights are the matmul's left operand, which tensor cores take straight from registers.
- A 16-bit word holds four codes. Taking code j of every word gives a tile in the words' own layout,
  which meets every fourth activation. So no weight moves between threads.
- Dequantising is a few integer instructions on two words at once, with no table.

It is the activations that must be sorted into fours. Either each program sorts its own, or
`regroup` sorts them once, and tensor cores read them as they arrive. Since `regroup` can give them
any order, it picks the one that leaves each of Hopper's threads the fewest scales to decode.

On Hopper, each kernel is launched while the one before it is still ending, so it begins by waiting
for that one's results.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

SHORTFALL = tl.constexpr(256)  # decoded weights are this many times too small


@triton.jit
def _decode(words: tl.tensor, scales: tl.tensor) -> tuple[tl.tensor, ...]:
    """The four codes of each word, times `scales` and 2**-126, as four BF16 tiles."""
    # A code's sign belongs in BF16's bit 15, and its other three bits in 8 to 6. So take two codes'
    # signs from one shift of the word, and their other bits from a shift that is 6 places lower.
    # `lop3` with 0xE4 chooses between its first two operands, bit by bit, as the third one says.
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 a, b, c, d, zero;
        mov.b32 zero, 0x80008000;
        shl.b32 a, $4, 8;  shl.b32 b, $4, 2;  lop3.b32 b,  a, b, 0x88008800, 0xE4;
                           shr.u32 d, $4, 6;  lop3.b32 d, $4, d, 0x88008800, 0xE4;
        shl.b32 a, b, 4;  and.b32 a, a, 0x81C081C0;  and.b32 b, b, 0x81C081C0;
        shl.b32 c, d, 4;  and.b32 c, c, 0x81C081C0;  and.b32 d, d, 0x81C081C0;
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
    moved = words.to(tl.int32) << (8 if which < 2 else 0)
    two = (moved & 0x8800) | ((moved >> 6) & ~0x8800)
    one = (two << (0 if which % 2 else 4)) & 0x81C0
    return (one << 16).to(tl.float32, bitcast=True) * scales


@triton.jit
def _finish_the_products() -> None:
    """Wait until Hopper's tensor cores have finished all that this program gave them.

    They read the weights from registers while the program runs on. Triton lets the next step decode
    into those registers too early, which now and then spoils a sum:
    https://github.com/triton-lang/triton/issues/9433
    """
    wait: tl.constexpr = "wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(wait, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _dealt(tile: tl.tensor) -> tl.tensor:
    """Take two columns from each quarter of a tile in turn.

    Hopper deals a row to four threads in that way. So each thread gets one quarter of the row as it
    lay in memory: whole blocks, whose scales no other thread has to decode too. On Ampere, Triton
    deals four columns at a time, and this order doubles the scales that a thread decodes.
    """
    quarters = tile.reshape(tile.shape[0], 4, tile.shape[1] // 8, 2)
    return quarters.permute(0, 2, 1, 3).reshape(tile.shape)


@triton.jit
def _in_fours(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """Every fourth column of a tile: from the first, the second, the third and the fourth."""
    even, odd = tl.split(x.reshape(x.shape[0], x.shape[1] // 4, 2, 2))
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    return x0, x1, x2, x3


@triton.jit(do_not_specialize=["tokens"])
def regroup(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    TOKENS_EACH: tl.constexpr,
    DEPTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Sort each step's columns into fours, and fill up the last tiles with zeros."""
    if HOPPER:
        gdc_wait()
    token = tl.program_id(0) * TOKENS_EACH + tl.arange(0, TOKENS_EACH)[:, None]
    column = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)[None, :]
    x = tl.load(x_ptr + token * COLUMNS + column, (token < tokens) & (column < COLUMNS), 0.0)
    at = out_ptr + (token * tl.cdiv(COLUMNS, DEPTH) + tl.program_id(1)) * DEPTH
    at += tl.arange(0, DEPTH // 4)[None, :]
    fours = _in_fours(x)
    for which in tl.static_range(4):
        tl.store(at + which * (DEPTH // 4), _dealt(fours[which]))


@triton.jit
def _regrouped(
    source: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tensor:
    """A step's sorted activations for the tokens from `first` on, as [depth, tokens].

    On Hopper the source is a tensor descriptor, and the hardware copies them. For older cards
    Triton would imitate that one number at a time.
    """
    if isinstance(source, tl.tensor_descriptor):
        x = source.load([first, step * DEPTH])
    else:
        token = first + tl.arange(0, TOKENS)[:, None]
        x = tl.load(source + (token * STEPS + step) * DEPTH + tl.arange(0, DEPTH)[None, :])
    return tl.trans(x)


@triton.jit(do_not_specialize=["tokens", "pieces"])
def partial_sums(
    out_ptr: tl.tensor,
    source: tl.tensor,
    more_source: tl.tensor,
    weight: tl.tensor,
    scales_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    tokens: tl.tensor,
    pieces: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS_EACH: tl.constexpr,
    MORE_TOKENS: tl.constexpr,
    ROWS_EACH: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    REGROUPED: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One piece of the sums for a tile of rows and tokens. `out` is [pieces, tokens, rows].

    Triton's sizes are powers of two, so a tile of 160 tokens is one of 128 and 32 more, which share
    the decoded weights. Each has its own source of activations. `weight` is the words, as a pointer
    or a tensor descriptor.
    """
    if HOPPER:
        gdc_wait()
    piece = tl.program_id(0) % pieces
    top = tl.program_id(0) // pieces * ROWS_EACH
    row = top + tl.arange(0, ROWS_EACH)[:, None]
    first = tl.program_id(1) * (TOKENS_EACH + MORE_TOKENS)
    token = first + tl.arange(0, TOKENS_EACH)
    read_row = row if ROWS % ROWS_EACH == 0 else tl.minimum(row, ROWS - 1)
    scales_ptr += read_row * (COLUMNS // 16)
    WHOLE: tl.constexpr = COLUMNS % DEPTH == 0
    STEPS: tl.constexpr = (COLUMNS + DEPTH - 1) // DEPTH
    total = tl.zeros((ROWS_EACH, TOKENS_EACH), tl.float32)
    if MORE_TOKENS:
        more = tl.zeros((ROWS_EACH, MORE_TOKENS), tl.float32)
    # If the loop might be skipped, ptxas waits for each tensor-core instruction before the next.
    tl.assume(piece < STEPS)
    for step in tl.range(piece, STEPS, pieces, num_stages=STAGES):
        word = step * (DEPTH // 4) + tl.arange(0, DEPTH // 4)[None, :]
        block = step * (DEPTH // 16) + tl.arange(0, DEPTH // 16)[None, :]
        column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        if isinstance(weight, tl.tensor_descriptor):
            words = weight.load([top, step * (DEPTH // 4)])
        else:
            at = weight + read_row * (COLUMNS // 4) + word
            words = tl.load(at, (word < COLUMNS // 4) | WHOLE, 0)
        bits = tl.load(scales_ptr + block, (block < COLUMNS // 16) | WHOLE, 0)
        if not REGROUPED:
            live = (token[:, None] < tokens) & ((column < COLUMNS) | WHOLE)
            x = tl.load(source + token[:, None] * COLUMNS + column, live, 0.0)

        # E4M3 bits moved into a float16 read as 2**-8 of their value. 2**126 makes up for _decode.
        scales = (bits.to(tl.uint16) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**126
        scales = tl.broadcast_to(scales[:, :, None], (ROWS_EACH, DEPTH // 16, 4))
        scales = scales.reshape(ROWS_EACH, DEPTH // 4)
        if REGROUPED:
            words, scales = _dealt(words), _dealt(scales)
        if HOPPER and REGROUPED:  # with four products in a step, Triton waits by itself
            _finish_the_products()
        if ASSEMBLY:
            w0, w1, w2, w3 = _decode(words, scales)
        else:
            w0, w1 = _decode_one(words, scales, 0), _decode_one(words, scales, 1)
            w2, w3 = _decode_one(words, scales, 2), _decode_one(words, scales, 3)
        if REGROUPED:  # side by side, the four tiles are still in the same threads
            x = _regrouped(source, first, step, TOKENS_EACH, DEPTH, STEPS)
            if MORE_TOKENS:
                after = first + TOKENS_EACH
                y = _regrouped(more_source, after, step, MORE_TOKENS, DEPTH, STEPS)
            weights = tl.join(tl.join(w0, w2), tl.join(w1, w3)).permute(0, 2, 3, 1)
            weights = weights.reshape(ROWS_EACH, DEPTH)
            total = tl.dot(weights, x, total)
            if MORE_TOKENS:
                more = tl.dot(weights, y, more)
        else:
            x0, x1, x2, x3 = _in_fours(x)
            total = tl.dot(w0, tl.trans(x0), total)
            total = tl.dot(w1, tl.trans(x1), total)
            total = tl.dot(w2, tl.trans(x2), total)
            total = tl.dot(w3, tl.trans(x3), total)
    scale = SHORTFALL * tl.load(global_scale_ptr)
    out_ptr += piece * tokens * ROWS + row
    tl.store(out_ptr + token[None, :] * ROWS, total * scale, (token < tokens) & (row < ROWS))
    if MORE_TOKENS:
        token = first + TOKENS_EACH + tl.arange(0, MORE_TOKENS)
        tl.store(out_ptr + token[None, :] * ROWS, more * scale, (token < tokens) & (row < ROWS))


@triton.jit
def add_up(
    partial_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Add the pieces in a fixed order. Atomic additions would give other bits on each call."""
    if HOPPER:
        gdc_wait()
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for piece in tl.static_range(PIECES):
        total += tl.load(partial_ptr + piece * size + index, index < size)
    tl.store(out_ptr + index, total, index < size)
