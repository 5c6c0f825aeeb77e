"""Find bad scales, NaN and infinity in stored tensors, from their bits and a piece at a time."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from helpers.checkpoints.formats import Problem, Stored, untiled
from helpers.checkpoints.shards import PLAIN_DTYPES, Entry
from helpers.runtime.text import counted

PIECE = 1 << 24  # bytes
BLOCKS_AT_ONCE = 256  # whose codes are read, to see whether a zero scale matters

# dtype: (the unsigned type of its bits, its sign bit, the lowest magnitude that is not finite)
BITS = {
    "F64": ("<u8", 1 << 63, 0x7FF << 52),
    "F32": ("<u4", 1 << 31, 0xFF << 23),
    "BF16": ("<u2", 1 << 15, 0xFF << 7),
    "F16": ("<u2", 1 << 15, 0x1F << 10),
    "F8_E4M3": ("u1", 1 << 7, 0x7F),
    "F8_E5M2": ("u1", 1 << 7, 0x7C),
    "F8_E8M0": ("u1", 0, 0xFF),
}
ONLY_NAN = {"F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80}  # these dtypes have one NaN, and no infinity
NO_INFINITY = ("F8_E4M3", "F8_E8M0")
# Attention masks and the bounds of a clamp, for which infinity is an ordinary value.
MAY_BE_INFINITE = re.compile(r"(mask|masked_bias|_min|_max|min_val|max_val)$")


def bad_values(stored: Stored, unpacked: bool = False) -> Iterator[Problem]:
    """Yield a problem for each scale tensor with a value that is zero, negative or not finite.

    A plain weight's scales count only if it is `unpacked`, to be quantised as it is loaded.
    """
    for entry in live_scales(stored, unpacked):
        for problem in _examine(stored, entry):
            # Integer formats have uses for any finite scale.
            if stored.format != "unknown" or problem.code == "non-finite-scale":
                yield problem


def live_scales(stored: Stored, unpacked: bool = False) -> list[Entry]:
    """Return the scales that `bad_values` examines."""
    idle = stored.format in PLAIN_DTYPES.values() and not unpacked
    roles = ["k_scale", "v_scale"]
    if not idle:
        roles += ["scale", "global", "input"]
    entries = [stored.parts[role] for role in roles if role in stored.parts]
    if stored.format == "unknown":
        return [entry for entry in entries if entry.dtype in PLAIN_DTYPES]
    return [entry for entry in entries if entry.dtype in (*BITS, "U8")]


def _examine(stored: Stored, entry: Entry) -> Iterator[Problem]:
    as_bytes = "F8_E4M3" if stored.format == "nvfp4" else "F8_E8M0"
    if (dtype := as_bytes if entry.dtype == "U8" else entry.dtype) not in BITS:
        return
    unsigned, sign, not_finite = BITS[dtype]
    counts = {"non-finite": 0, "negative": 0, "zero": 0}
    for offset, piece in _pieces(stored, entry):
        bits = piece.view(unsigned)
        if not bits.size or (bits.min() > 0 and bits.max() < not_finite):
            continue
        magnitude = bits & (sign - 1) if sign else bits
        finite, zero = magnitude < not_finite, magnitude == 0
        counts["non-finite"] += int((~finite).sum())
        counts["negative"] += int((finite & ~zero & (bits != magnitude)).sum())
        counts["zero"] += _erasing(stored, entry, np.flatnonzero(zero) + offset // bits.itemsize)
    for kind, count in counts.items():
        if count:
            yield Problem(f"{kind}-scale", f"{entry.name} has {counted(count, f'{kind} value')}")


def _pieces(stored: Stored, entry: Entry) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Yield offsets and bytes. Swizzled scales come in their natural order, with no padding."""
    size = entry.end - entry.start
    if stored.tiled and size and entry is stored.parts["scale"]:
        yield 0, untiled(entry.raw(0, size), stored.tiled).ravel()
    else:
        yield from ((offset, entry.raw(offset, PIECE)) for offset in range(0, size, PIECE))


def _erasing(stored: Stored, entry: Entry, places: NDArray[np.intp]) -> int:
    """Return how many of these zero scales erase a weight. In a pruned row, none does."""
    if entry is not stored.parts.get("scale") or not stored.block:
        return len(places)
    if any(problem.code == "misshapen-scale" for problem in stored.problems):
        return 0  # there is no telling which weights they cover, or whether they are padding
    weight, (height, width) = stored.parts["weight"], stored.block
    if stored.format in ("nvfp4", "mxfp4"):
        size, magnitude = height * width // 2, 0x77
    elif height == 1 and width and weight.shape[-1] % width == 0:
        size, magnitude = width, 0x7F
    else:
        return len(places)
    if not len(places) or weight.start == weight.end:
        return 0
    apart = weight.shape[-1] if stored.transposed else 1  # the bytes of one block
    codes = np.memmap(weight.path, np.uint8, "r", weight.start, weight.end - weight.start)
    blocks = np.asarray(codes).reshape(-1, size, apart)
    batches = (
        places[start : start + BLOCKS_AT_ONCE] for start in range(0, len(places), BLOCKS_AT_ONCE)
    )
    return sum(int((blocks[at // apart, :, at % apart] & magnitude).any(1).sum()) for at in batches)


def count_non_finite(entry: Entry) -> tuple[int, int]:
    """Return how many values are NaN, and how many are infinite where they should not be."""
    dtype = "F32" if entry.dtype == "C64" else entry.dtype
    if dtype not in BITS and dtype not in ONLY_NAN:
        return 0, 0
    nans = infinities = 0
    for offset in range(0, entry.end - entry.start, PIECE):
        piece = entry.raw(offset, PIECE)
        if dtype in ONLY_NAN:
            nans += int(np.count_nonzero(piece == ONLY_NAN[dtype]))
            continue
        unsigned, sign, not_finite = BITS[dtype]
        magnitude = piece.view(unsigned)
        if sign:
            magnitude &= sign - 1
        if magnitude.max() >= not_finite:
            nans += int(np.count_nonzero(magnitude > not_finite))
            infinities += int(np.count_nonzero(magnitude == not_finite))
    if dtype in NO_INFINITY:
        return nans + infinities, 0
    return nans, 0 if MAY_BE_INFINITE.search(entry.name) else infinities
