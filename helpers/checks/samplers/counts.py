"""Exact binomial tests of how often sets of tokens were drawn, and the power of those tests.

Among n independent draws, the number that fall in a set of tokens is binomial, whatever the set.
No set is chosen by the draws that test it, and the tests split the false-alarm rate beforehand.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special, stats

from helpers.checks.samplers.inputs import Distribution, Ids, PerToken
from helpers.checks.samplers.report import Count

PerSet = Float[np.ndarray, " sets"]
Mask = Bool[np.ndarray, " vocabulary"]
POWER = 0.9
# Each family of tests gets this part of the false-alarm rate. The parts may sum to 1 at most.
SHARES = {
    "tokens": 0.35,
    "head-or-tail": 0.25,
    "id-range": 0.15,
    "scattered": 0.1,
    "repeats": 0.1,
}
MAX_BLOCKS = 1024
STRIDES = (2, 3, 4, 8, 16, 32, 64, 128)
EXACT_RANKS = 256  # the power is computed for each of this many likeliest tokens


@dataclass(frozen=True)
class Sets:
    """Sets of tokens.

    Attributes:
        totals: Adds up a value of each token over each set.
        describe: Says what the set of a given number is.
    """

    totals: Callable[[PerToken], PerSet]
    describe: Callable[[int], str]

    def bounds(self, target: Distribution) -> tuple[PerSet, PerSet]:
        """Return bounds on each set's probability, tightened by those on its complement's."""
        low, high = self.totals(target.low), self.totals(target.high)
        noise = 1e-12 * (high > 0)  # of a float64 sum
        least = np.maximum(low, 1 - (target.high.sum() - high)) - noise
        most = np.minimum(high, 1 - (target.low.sum() - low)) + noise
        return least.clip(0, 1), most.clip(0, 1)


def p_values(seen: Int[np.ndarray, " sets"], n: int, least: PerSet, most: PerSet) -> PerSet:
    """Return two-sided p-values: twice the exact tail, at the bound nearest to each count."""
    tail = np.ones(len(seen))
    over, under = seen > n * most, seen < n * least
    tail[over] = special.betainc(seen[over], n - seen[over] + 1, most[over])
    tail[under] = special.betainc(n - seen[under], seen[under] + 1, 1 - least[under])
    return np.minimum(2 * tail, 1)


def detectable_probabilities(
    n: int, least: PerSet, most: PerSet, level: PerSet
) -> tuple[PerSet, PerSet]:
    """Return the probabilities, below and above, that a test at `level` rejects with `POWER`.

    NaN means that there is none, as for a token so rare that it is no surprise never to see it.
    """
    few = stats.binom.ppf(level / 2, n, least) - 1
    many = n - stats.binom.ppf(level / 2, n, 1 - most) + 1
    return stats.beta.isf(POWER, few + 1, n - few), stats.beta.ppf(POWER, many, n - many + 1)


def missed_if_absent(n: int, least: PerSet, level: PerSet | float) -> Bool[np.ndarray, " sets"]:
    """Return which sets could go undrawn without an alarm."""
    return 2 * (1 - least) ** n > level


EACH_TOKEN = Sets(lambda values: values, lambda token: f"token {token}")


def token_levels(target: Distribution, rate: float) -> PerToken:
    """Return each token's part of `rate`: half is shared equally, and half by probability."""
    return rate * ((target.high > 0) / len(target.ranked) + target.p) / 2


def cuts_of(target: Distribution) -> Int[np.ndarray, " cuts"]:
    """Return the ranks at which to split a head from a tail: by rank, and by tail mass."""
    size = len(target.ranked)
    rising = np.cumsum(target.p[target.ranked][::-1])
    masses = np.r_[np.arange(1, 20) / 20, 0.05 * 0.5 ** (np.arange(1, 40) / 2)]
    by_rank = 2 ** np.arange(0, np.log2(size), 0.5)
    cuts = np.unique(np.r_[by_rank.round(), size - np.searchsorted(rising, masses)]).astype(int)
    return cuts[(cuts > 0) & (cuts < size)]


def by_rank(target: Distribution) -> Sets:
    """Return every tail of `cuts_of`, and then the bands between the cuts."""
    cuts, size = cuts_of(target), len(target.ranked)
    starts, stops = np.r_[cuts, cuts[:-1]], np.r_[np.full(len(cuts), size), cuts[1:]]

    def totals(values: PerToken) -> PerSet:
        tails = np.r_[np.cumsum(values[target.ranked][::-1])[::-1], 0]
        return tails[starts] - tails[stops]

    def describe(i: int) -> str:
        if stops[i] == size:
            head = "token" if starts[i] == 1 else f"{starts[i]:,}"
            return f"all but the likeliest {head}"
        return f"the tokens ranked {starts[i] + 1:,} to {stops[i]:,}"

    return Sets(totals, describe)


def strata(target: Distribution) -> dict[str, Mask]:
    """Return all tokens, and the rare ones alone, whose bias common tokens' noise would hide."""
    found = {"": target.high > 0}
    for limit in (1e-3, 1e-4, 1e-5):
        rare = (target.p < limit) & (target.high > 0)
        if 1 < rare.sum() < min(mask.sum() for mask in found.values()):
            found[f" with a probability under {limit:g}"] = rare
    return found


def by_id(target: Distribution) -> list[Sets]:
    """Return blocks of ids, as in a shard or a tile, and strided ids, as in a vector lane."""
    size = len(target.p)
    widths = [2**k for k in range(1, (size - 1).bit_length()) if size <= MAX_BLOCKS * 2**k]
    found = []
    for qualifier, mask in strata(target).items():
        found += [_blocks(width, mask, qualifier) for width in widths]
        found += [_lanes(stride, mask, qualifier) for stride in STRIDES if 2 * stride <= size]
    return found


def _blocks(width: int, mask: Mask, qualifier: str) -> Sets:
    step = width // 2  # blocks overlap by half

    def totals(values: PerToken) -> PerSet:
        halves = np.add.reduceat(values * mask, np.arange(0, len(mask), step))
        return halves + np.r_[halves[1:], 0]

    return Sets(
        totals, lambda i: f"ids {i * step} to {min(i * step + width, len(mask)) - 1}{qualifier}"
    )


def _lanes(stride: int, mask: Mask, qualifier: str) -> Sets:
    return Sets(
        lambda values: np.pad(values * mask, (0, -len(mask) % stride)).reshape(-1, stride).sum(0),
        lambda i: f"ids that leave {i} when divided by {stride}{qualifier}",
    )


def outliers(target: Distribution, counts: Int[np.ndarray, " vocabulary"]) -> list[Sets]:
    """Return the tokens that one half of the draws had too often or too seldom."""
    expected = counts.sum() * target.p
    excess = (counts - expected) / np.sqrt(expected + 0.25)
    picks = {"over": excess > 0, "well over": excess > 1.5, "well under": excess < -1}
    return [
        _chosen(mask & pick, f"{qualifier} that the other half of the draws had {how} their share")
        for qualifier, mask in strata(target).items()
        for how, pick in picks.items()
    ]


def _chosen(mask: Mask, qualifier: str) -> Sets:
    return Sets(lambda v: np.array([v @ mask]), lambda _: f"the {mask.sum():,} tokens{qualifier}")


def counts_of(ids: Ids, target: Distribution) -> PerToken:
    """Return how often each token was drawn. Ids outside the vocabulary are left out."""
    return np.bincount(ids[(ids >= 0) & (ids < len(target.p))], minlength=len(target.p))


def rejected_tokens(
    target: Distribution, counts: PerToken, n: int, rate: float
) -> dict[int, Count]:
    """Return the single tokens that fail, the furthest from its expected count first."""
    levels = token_levels(target, rate * SHARES["tokens"])
    return _rejected(EACH_TOKEN, target, counts, n, levels)


def rejected_groups(
    target: Distribution, counts: PerToken, n: int, rate: float
) -> dict[str, list[Count]]:
    """Return the sets that fail, among those that the probabilities alone decide."""
    families = {"head-or-tail": [by_rank(target)], "id-range": by_id(target)}
    return {
        name: rejected_sets(family, target, counts, n, rate * SHARES[name])
        for name, family in families.items()
    }


def rejected_scatter(target: Distribution, ids: Ids, rate: float) -> list[Count]:
    """Return the outliers of one half of the draws that fail in the other half too."""
    halves = np.array_split(ids, 2)
    found = []
    for selecting, testing in (halves, halves[::-1]):
        family = outliers(target, counts_of(selecting, target))
        share = rate * SHARES["scattered"] / 2
        found += rejected_sets(family, target, counts_of(testing, target), len(testing), share)
    return sorted(found, key=lambda count: -count.surprise)


def rejected_sets(
    family: Sequence[Sets], target: Distribution, counts: PerToken, n: int, rate: float
) -> list[Count]:
    """Return the sets that fail. `rate` is split among the members, and then among their sets."""
    found: list[Count] = []
    for sets in family:
        found += _rejected(sets, target, counts, n, rate / len(family)).values()
    return sorted(found, key=lambda count: -count.surprise)


def _rejected(
    sets: Sets, target: Distribution, counts: PerToken, n: int, rate: PerSet | float
) -> dict[int, Count]:
    """Return the sets that fail, by number. `rate` is one a set, or one for all to share."""
    seen = sets.totals(counts)
    level = rate / max(len(seen), 1) if isinstance(rate, float) else rate
    least, most = sets.bounds(target)
    p_value = p_values(seen, n, least, most)
    failed = np.flatnonzero((p_value <= level) & (most > 0))
    if not len(failed):
        return {}
    expected = n * sets.totals(target.p)
    found = {
        i: Count(sets.describe(i), int(seen[i]), float(expected[i]), n, float(p_value[i]))
        for i in failed.tolist()
    }
    return dict(sorted(found.items(), key=lambda item: -item[1].surprise))


@dataclass(frozen=True)
class Sensitivity:
    """The smallest biases that a number of draws would reveal.

    Attributes:
        smallest_bias: As in `SamplerReport`, and so is `smallest_cut`.
        rare_tokens: How many tokens could each go undrawn without an alarm.
        rare_mass: Their total probability.
    """

    smallest_bias: float
    smallest_cut: float | None
    rare_tokens: int
    rare_mass: float


def sensitivity_of(target: Distribution, n: int, rate: float) -> Sensitivity:
    """Return what `n` draws would reveal, from the binomial distribution alone."""
    levels = token_levels(target, rate * SHARES["tokens"])[target.ranked]
    least, most = (bound[target.ranked] for bound in EACH_TOKEN.bounds(target))
    p = target.p[target.ranked]
    # Rarer tokens go in bands of 1% in probability, and each band is judged by its worst ends.
    band_starts = np.flatnonzero(np.diff(np.floor(100 * np.log(p.clip(min=1e-12))))) + 1
    first = np.union1d(np.arange(min(len(p), EXACT_RANKS)), band_starts)
    last = np.r_[first[1:], len(p)] - 1
    below, above = detectable_probabilities(n, least[last], most[first], levels[last])
    shifts = np.r_[p[first] - np.nan_to_num(below), np.nan_to_num(above, nan=1) - p[last]]
    one_stray_draw = 1 - (1 - POWER) ** (1 / n)
    rare = missed_if_absent(n, least, levels) & (p > 0)
    return Sensitivity(
        max(float(shifts.max()), one_stray_draw),
        _smallest_cut(target, n, rate),
        int(rare.sum()),
        float(p[rare].sum()),
    )


def _smallest_cut(target: Distribution, n: int, rate: float) -> float | None:
    sets, tails = by_rank(target), len(cuts_of(target))
    least, _ = sets.bounds(target)
    level = rate * SHARES["head-or-tail"] / max(len(least), 1)
    masses = sets.totals(target.p)[:tails][~missed_if_absent(n, least[:tails], level)]
    return float(masses.min()) if len(masses) else None
