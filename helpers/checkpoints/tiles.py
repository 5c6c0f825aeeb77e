"""Block scales as Blackwell reads them ("swizzled"): padded to tiles of 128 rows by 4 blocks."""

import math

import numpy as np
from einops import rearrange
from numpy.typing import NDArray


def tiled_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes that scales of `shape`, [..., rows, blocks], may have once they are tiled."""
    *stack, rows, blocks = shape
    down, across = -(-math.prod(stack) * rows // 128), -(-blocks // 4)
    shapes = [(32 * down, 16 * across), (512 * down * across,)]
    return [(*stack, rows // 4, 16 * across), *shapes] if stack and rows % 128 == 0 else shapes


def untiled(scales: NDArray[np.uint8], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Tiled bytes in their natural order, as an array of `shape`, without the padding."""
    *rows, blocks = shape
    order = "(down across row quarter block) -> (down quarter row) (across block)"
    padded = rearrange(scales.ravel(), order, across=-(-blocks // 4), row=32, quarter=4, block=4)
    return np.ascontiguousarray(padded[: math.prod(rows), :blocks]).reshape(shape)
