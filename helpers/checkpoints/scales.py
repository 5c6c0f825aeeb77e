"""Check the values of a module's scales, a piece at a time and without decoding them."""

from collections.abc import Iterator

import numpy as np

from helpers.checkpoints.formats import PLAIN, Problem, Stored
from helpers.checkpoints.shards import Entry

PIECE = 1 << 24  # bytes
MOST_PEEKS = 256  # blocks of one piece whose codes are read to see whether a zero scale matters

# dtype: (the unsigned type of its bits, its sign bit, the lowest magnitude that is not finite)
BITS = {
    "F64": ("<u8", 1 << 63, 0x7FF << 52),
    "F32": ("<u4", 1 << 31, 0xFF << 23),
    "BF16": ("<u2", 1 << 15, 0xFF << 7),
    "F16": ("<u2", 1 << 15, 0x1F << 10),
    "F8_E4M3": ("u1", 1 << 7, 0x7F),
    "F8_E8M0": ("u1", 0, 0xFF),
}


def bad_values(stored: Stored) -> Iterator[Problem]:
    """A problem for each scale tensor with a value that is zero, negative or not finite."""
    if stored.format == "unknown":
        return
    plain = stored.format in PLAIN.values()
    for role in ("k_scale", "v_scale") + (() if plain else ("scale", "global", "input")):
        if entry := stored.parts.get(role):
            yield from _examine(stored, entry)


def _examine(stored: Stored, entry: Entry) -> Iterator[Problem]:
    as_bytes = "F8_E4M3" if stored.format == "nvfp4" else "F8_E8M0"
    if (dtype := as_bytes if entry.dtype == "U8" else entry.dtype) not in BITS:
        return
    unsigned, sign, not_finite = BITS[dtype]
    counts = {"non-finite": 0, "negative": 0, "zero": 0}
    for offset in range(0, entry.end - entry.start, PIECE):
        bits = entry.raw(offset, PIECE).view(unsigned)
        if bits.min() > 0 and bits.max() < not_finite:
            continue
        magnitude = bits & (sign - 1) if sign else bits
        finite, zero = magnitude < not_finite, magnitude == 0
        counts["non-finite"] += int((~finite).sum())
        counts["negative"] += int((finite & ~zero & (bits != magnitude)).sum())
        places = np.flatnonzero(zero)
        sample = places[:: max(1, len(places) // MOST_PEEKS)] + offset // bits.itemsize
        if any(_erases_codes(stored, entry, int(place)) for place in sample):
            counts["zero"] += len(places)
    for kind, count in counts.items():
        if count:
            message = f"{entry.name} has {count:,} {kind} value{'s' * (count > 1)}"
            yield Problem(f"{kind}-scale", message)


def _erases_codes(stored: Stored, entry: Entry, place: int) -> bool:
    """A zero scale is harmless over weights that are zero anyway, as in a pruned row."""
    if entry != stored.parts.get("scale") or stored.problems or not stored.block:
        return True
    if stored.format in ("nvfp4", "mxfp4"):
        size, magnitude = stored.block[1] // 2, 0x77
    elif stored.format == "fp8-channel":
        size, magnitude = stored.block[1], 0x7F
    else:
        return True
    return bool((stored.parts["weight"].raw(place * size, size) & magnitude).any())
