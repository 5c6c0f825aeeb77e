"""Match tensors that hold the same values in another layout: transposed, reshaped or stacked."""

from collections.abc import Iterator, Mapping
from itertools import permutations

from torch import Tensor

from helpers.numerics.divergence.likeness import alike

MOST_AXES = 5  # of a stacked KV cache without its batch axis; more are tried in one order only


def unmatched(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]
) -> tuple[list[str], list[str]]:
    """Return the paths on each side whose values the other side has in no layout."""
    left = dict(ours), dict(theirs)
    for wholes, pieces in (left, left[::-1]):
        for path in list(wholes):
            if found := _pieces_of(wholes[path], pieces):
                del wholes[path]
                for piece in found:
                    del pieces[piece]
    return list(left[0]), list(left[1])


def _pieces_of(whole: Tensor, pieces: Mapping[str, Tensor]) -> list[str]:
    """Return the paths of the equally large pieces that make up `whole`, or none."""
    flat = {path: values.flatten() for path, values in pieces.items()}
    for size in {len(values) for values in flat.values() if whole.numel() % len(values) == 0}:
        candidates = {path: values for path, values in flat.items() if len(values) == size}
        if whole.numel() // size > len(candidates):
            continue
        for layout in _layouts(whole.squeeze()):
            rows = {str(index): row for index, row in enumerate(layout.reshape(-1, size))}
            if len(pairs := alike(rows, candidates)) == len(rows):
                return list(pairs.values())
    return []


def _layouts(values: Tensor) -> Iterator[Tensor]:
    if values.ndim > MOST_AXES:
        return iter([values])
    return map(values.permute, permutations(range(values.ndim)))
