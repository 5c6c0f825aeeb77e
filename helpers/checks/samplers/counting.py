"""Count the draws in each set of tokens, and keep the counts that chance does not explain."""

from collections.abc import Sequence

import numpy as np

from helpers.checks.samplers import token_sets
from helpers.checks.samplers.binomial import PerSet, Sets, chance_of
from helpers.checks.samplers.distribution import Distribution, Ids, PerToken
from helpers.checks.samplers.sampler_report import SHARES, Count


def counts_of(ids: Ids, law: Distribution) -> PerToken:
    return np.bincount(ids[(ids >= 0) & (ids < len(law.p))], minlength=len(law.p))


def odd_tokens(law: Distribution, counts: PerToken, n: int, rate: float) -> dict[int, Count]:
    """The single tokens that fail, the furthest from its share first."""
    levels = token_sets.token_levels(law, rate * SHARES["tokens"])
    return _rejected(token_sets.EACH_TOKEN, law, counts, n, levels)


def odd_groups(law: Distribution, counts: PerToken, n: int, rate: float) -> dict[str, list[Count]]:
    """The sets that fail, among those that the probabilities alone decide."""
    families = {"head-or-tail": [token_sets.by_rank(law)], "id-range": token_sets.by_id(law)}
    return {
        name: odd_sets(family, law, counts, n, rate * SHARES[name])
        for name, family in families.items()
    }


def odd_scatter(law: Distribution, ids: Ids, rate: float) -> list[Count]:
    """Let each half of the draws name suspects, and the other half try them."""
    halves = np.array_split(ids, 2)
    found = []
    for naming, trying in (halves, halves[::-1]):
        family = token_sets.suspects(law, counts_of(naming, law))
        share = rate * SHARES["scattered"] / 2
        found += odd_sets(family, law, counts_of(trying, law), len(trying), share)
    return sorted(found, key=lambda count: -count.surprise)


def odd_sets(
    family: Sequence[Sets], law: Distribution, counts: PerToken, n: int, rate: float
) -> list[Count]:
    """Share `rate` equally among the family's members, and each part equally among its sets."""
    found: list[Count] = []
    for sets in family:
        found += _rejected(sets, law, counts, n, rate / len(family)).values()
    return sorted(found, key=lambda count: -count.surprise)


def _rejected(
    sets: Sets, law: Distribution, counts: PerToken, n: int, rate: PerSet | float
) -> dict[int, Count]:
    """`rate` is one for each set, or one for them all to share."""
    seen = sets.totals(counts)
    level = rate / max(len(seen), 1) if isinstance(rate, float) else rate
    least, most = sets.bounds(law)
    chance = chance_of(seen, n, least, most)
    if not len(failed := np.flatnonzero((chance <= level) & (most > 0))):
        return {}
    expected = n * sets.totals(law.p)
    found = {
        int(i): Count(sets.describe(int(i)), int(seen[i]), float(expected[i]), n, float(chance[i]))
        for i in failed
    }
    return dict(sorted(found.items(), key=lambda item: -item[1].surprise))
