"""How `nvfp4_matmul` divides a product among programs: its tiles, and the choice of one.

The choice is made from an estimate of the time, and not by trying. Trying could choose differently
in another process, and another choice gives other bits.
"""

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import NamedTuple

DEPTH = 256  # columns in one step of the loop
MOST_PIECES = 16
START_AND_STORE = 128  # what a program costs outside its loop, as so many columns
PARTIAL_SUM = 0.0035  # nanoseconds to write one and read it again
LAUNCHES = 2000  # nanoseconds that each part takes, whatever its size


class Tile(NamedTuple):
    """A program's tokens and weight rows, its warps, and how many fit on one multiprocessor."""

    tokens: int
    rows: int
    warps: int
    resident: int
    depth: int = DEPTH
    stages: int = 3  # steps that are on their way from memory at once
    regrouped: bool = False  # a kernel of its own sorts the activations first
    pace: float = 1.0  # nanoseconds of a busy multiprocessor for one column

    @property
    def counts(self) -> tuple[int, int]:
        """The tokens as a power of two and the rest, which is another or 0."""
        first = 2 ** (self.tokens.bit_length() - 1)
        return first, self.tokens - first


class Product(NamedTuple):
    """The sizes of a product, and the multiprocessors that share it."""

    tokens: int
    rows: int
    columns: int
    cores: int


# The paces and the costs above are fitted to Hopper cards' times, at three shapes of the weight.
TILES = (
    Tile(8, 64, 2, 6, pace=1.0),
    Tile(16, 128, 4, 2, pace=3.2),
    Tile(32, 128, 4, 2, regrouped=True, pace=3.5),
    Tile(64, 64, 4, 3, depth=128, regrouped=True, pace=2.3),
    Tile(128, 64, 4, 2, depth=128, regrouped=True, pace=3.4),
)
# For data-centre cards. RTX 30, 40 and 50 cards give a program only 99 KiB of shared memory.
WIDE_TILES = (
    Tile(160, 64, 4, 1, depth=128, regrouped=True, pace=5.5),
    Tile(160, 128, 8, 1, depth=128, regrouped=True, pace=9.2),
    Tile(256, 128, 8, 1, depth=128, regrouped=True, pace=10.8),
)
WIDE_TILE_BYTES = 160 * 1024


class Part(NamedTuple):
    """Some of the tokens, how they are multiplied, and how long that should take."""

    nanoseconds: float
    tokens: int
    tile: Tile
    pieces: int


def best_parts(product: Product, tiles: Sequence[Tile]) -> list[Part]:
    """All tokens with one tile, or whole large tiles and then the rest with a smaller one.

    A tile costs the same full or empty, so with one size 257 tokens would take as long as 384.
    """
    rest = product.tokens % max(tile.tokens for tile in tiles)
    ways = [
        [_best_part(product._replace(tokens=count), tiles) for count in counts if count]
        for counts in ([product.tokens], [product.tokens - rest, rest])
    ]
    return min(ways, key=lambda parts: sum(part.nanoseconds for part in parts))


def _best_part(product: Product, tiles: Sequence[Tile]) -> Part:
    choices = ((tile, best_pieces(product, tile)) for tile in tiles)
    return min(Part(nanoseconds(product, *choice), product.tokens, *choice) for choice in choices)


def best_pieces(product: Product, tile: Tile) -> int:
    """Into how many pieces to cut each sum, so that the card's last round of programs is full."""
    most = min(ceil(product.columns / tile.depth), MOST_PIECES)
    return min(range(1, most + 1), key=partial(nanoseconds, product, tile))


def nanoseconds(product: Product, tile: Tile, pieces: int) -> float:
    """An estimate of the time. A round of programs takes as long part empty as full."""
    tokens, rows, columns, cores = product
    programs = ceil(tokens / tile.tokens) * ceil(rows / tile.rows) * pieces
    each_core = ceil(programs / (cores * tile.resident)) * tile.resident
    length = ceil(columns / (tile.depth * pieces)) * tile.depth + START_AND_STORE
    adding = PARTIAL_SUM * programs * tile.tokens * tile.rows if pieces > 1 else 0
    return LAUNCHES + each_core * length * tile.pace + adding
