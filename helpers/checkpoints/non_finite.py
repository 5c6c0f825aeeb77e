"""Count the NaNs and infinities in a stored tensor, from its bits and a piece at a time."""

import re

import numpy as np

from helpers.checkpoints.scales import BITS, PIECE
from helpers.checkpoints.shards import Entry

ONLY_NAN = {"F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80}  # these dtypes have one NaN, and no infinity
NO_INFINITY = ("F8_E4M3", "F8_E8M0")
# Attention masks and the bounds of a clamp, for which infinity is an ordinary value.
MAY_BE_INFINITE = re.compile(r"(mask|masked_bias|_min|_max|min_val|max_val)$")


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
