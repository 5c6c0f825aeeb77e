"""The sets of tokens whose draws are counted. None is chosen by the draws that test it."""

import numpy as np
from jaxtyping import Bool, Int

from helpers.checks.samplers.binomial import PerSet, Sets
from helpers.checks.samplers.distribution import Distribution, PerToken

Mask = Bool[np.ndarray, " vocabulary"]
MOST_BLOCKS = 1024
STRIDES = (2, 3, 4, 8, 16, 32, 64, 128)

EACH_TOKEN = Sets(lambda values: values, lambda token: f"token {token}")


def token_levels(law: Distribution, rate: float) -> PerToken:
    """Each token's part of `rate`: half is shared equally, and half by probability."""
    return rate * ((law.high > 0) / len(law.ranked) + law.p) / 2


def cuts_of(law: Distribution) -> Int[np.ndarray, " cuts"]:
    """Ranks at which to part a head from a tail: by rank, and by the mass of the tail."""
    size = len(law.ranked)
    rising = np.cumsum(law.p[law.ranked][::-1])
    masses = np.r_[np.arange(1, 20) / 20, 0.05 * 0.5 ** (np.arange(1, 40) / 2)]
    by_rank = 2 ** np.arange(0, np.log2(size), 0.5)
    cuts = np.unique(np.r_[by_rank.round(), size - np.searchsorted(rising, masses)]).astype(int)
    return cuts[(cuts > 0) & (cuts < size)]


def by_rank(law: Distribution) -> Sets:
    """Every tail of `cuts_of`, and then the bands between the cuts."""
    cuts, size = cuts_of(law), len(law.ranked)
    starts, stops = np.r_[cuts, cuts[:-1]], np.r_[np.full(len(cuts), size), cuts[1:]]

    def totals(values: PerToken) -> PerSet:
        tails = np.r_[np.cumsum(values[law.ranked][::-1])[::-1], 0]
        return tails[starts] - tails[stops]

    def describe(i: int) -> str:
        if stops[i] == size:
            return "all but the likeliest" + (" token" if starts[i] == 1 else f" {starts[i]:,}")
        return f"the tokens ranked {starts[i] + 1:,} to {stops[i]:,}"

    return Sets(totals, describe)


def strata(law: Distribution) -> dict[str, Mask]:
    """All tokens, and the rare ones alone, whose bias a common token's noise would drown."""
    found = {"": law.high > 0}
    for limit in (1e-3, 1e-4, 1e-5):
        rare = (law.p < limit) & (law.high > 0)
        if 1 < rare.sum() < min(mask.sum() for mask in found.values()):
            found[f" with a probability under {limit:g}"] = rare
    return found


def by_id(law: Distribution) -> list[Sets]:
    """Blocks of ids, as a shard or a tile has, and ids at a stride, as a vector's lane has."""
    size = len(law.p)
    widths = [2**k for k in range(1, (size - 1).bit_length()) if size <= MOST_BLOCKS * 2**k]
    found = []
    for words, mask in strata(law).items():
        found += [_blocks(width, mask, words) for width in widths]
        found += [_lanes(stride, mask, words) for stride in STRIDES if 2 * stride <= size]
    return found


def _blocks(width: int, mask: Mask, words: str) -> Sets:
    step = width // 2  # blocks overlap by half

    def totals(values: PerToken) -> PerSet:
        halves = np.add.reduceat(values * mask, np.arange(0, len(mask), step))
        return halves + np.r_[halves[1:], 0]

    return Sets(
        totals, lambda i: f"ids {i * step} to {min(i * step + width, len(mask)) - 1}{words}"
    )


def _lanes(stride: int, mask: Mask, words: str) -> Sets:
    return Sets(
        lambda values: np.pad(values * mask, (0, -len(mask) % stride)).reshape(-1, stride).sum(0),
        lambda i: f"ids that leave {i} when divided by {stride}{words}",
    )


def suspects(law: Distribution, counts: Int[np.ndarray, " vocabulary"]) -> list[Sets]:
    """The tokens that one half of the draws had too often or too seldom, for the other to test."""
    expected = counts.sum() * law.p
    excess = (counts - expected) / np.sqrt(expected + 0.25)
    picks = {"over": excess > 0, "well over": excess > 1.5, "well under": excess < -1}
    return [
        _chosen(mask & pick, f"{words} that the other half of the draws had {how} their share")
        for words, mask in strata(law).items()
        for how, pick in picks.items()
    ]


def _chosen(mask: Mask, words: str) -> Sets:
    return Sets(lambda v: np.array([v @ mask]), lambda _: f"the {mask.sum():,} tokens{words}")
