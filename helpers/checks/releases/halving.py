"""Which release to try next. It knows nothing of packages: a result is anything comparable."""

from collections.abc import Hashable, Mapping
from itertools import pairwise

Results = Mapping[int, Hashable | None]  # by a release's place in the row; None if it was skipped


def changes(results: Results, every: bool) -> list[tuple[int, int]]:
    """Pairs of places whose results differ, with no known result between. The first, or `every`."""
    known = sorted(place for place, result in results.items() if result is not None)
    pairs = [(a, b) for a, b in pairwise(known) if results[a] != results[b]]
    return pairs if every else pairs[:1]


def next_place(results: Results, every: bool) -> int | None:
    """None once nothing inside a change is left to try.

    It is the middle of the longest untried stretch. Broken releases come in runs, so that is
    a better place than the one beside a skipped release.
    """
    for low, high in changes(results, every):
        tried = sorted(place for place in results if low <= place <= high)
        a, b = max(pairwise(tried), key=lambda gap: gap[1] - gap[0])
        if b - a > 1:
            return (a + b) // 2
    return None
