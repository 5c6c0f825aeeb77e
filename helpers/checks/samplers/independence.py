"""Test whether draws depend on each other, without using the target distribution.

Take two pairs of draws at one distance, (a, b) and (c, d). If the draws are independent and alike,
exchanging b and d changes nothing. So the pairs are as likely to gain matches by the exchange as to
lose some, and a sign test is exact.
"""

import numpy as np
from jaxtyping import Int
from scipy import fft, special, stats

from helpers.checks.samplers.inputs import Distribution, Ids

TESTS = 6  # three fixed distances, one that each half picks for the other, and the spread
MAX_COUNT = 200  # the spread is judged on tokens with at most this many draws


def repeats_in(ids: Ids, batch: int, rate: float) -> list[str]:
    """Return a sentence for each way in which draws agree too often or too seldom."""
    first, second = np.array_split(ids, 2)
    trials = [(ids, 1), (ids, 2), (ids, batch)]
    trials += [(second, _likeliest_period(first)), (first, _likeliest_period(second))]
    found: dict[int, str] = {}
    for part, lag in trials:
        together, crossed, pairs = _matches(part, lag)
        wins, losses = (together > crossed).sum(), (together < crossed).sum()
        if 2 * stats.binom.cdf(min(wins, losses), wins + losses, 0.5) <= rate / TESTS:
            which = "at the same place in two calls" if lag == batch else f"{lag:,} apart"
            found.setdefault(
                lag,
                f"draws {which} are equal in {together.sum():,} of {pairs:,} pairs, "
                f"and unrelated draws in {crossed.sum():,}",
            )
    return list(found.values()) or _split_half_test(ids, rate / TESTS)


def could_see_repeats(target: Distribution, draws: int, rate: float) -> bool:
    """Return whether a second call that copied the first would usually be noticed."""
    unequal = 1 - target.p @ target.p
    return bool(not unequal or draws // 4 * unequal >= np.log2(2 * TESTS / rate))


def _split_half_test(ids: Ids, level: float) -> list[str]:
    """Return a sentence if tokens are split between the halves too evenly, or too unevenly.

    That shows copies, or drawing without replacement, in any order. If a coin chose each draw's
    half, the tokens' splits would be independent binomials, and Chernoff's bound would hold with
    their exact generating function. Our halves are that, given their sizes. So we divide the bound
    by the chance of those sizes.
    """
    n = len(ids)
    _, which, totals = np.unique(ids, return_inverse=True, return_counts=True)
    early = np.bincount(which[: n // 2], minlength=len(totals))
    judged = (totals > 1) & (totals <= MAX_COUNT)
    if not judged.any():
        return []
    spread = ((2 * early - totals) ** 2 / totals)[judged].sum()
    sizes, tokens = np.unique(totals[judged], return_counts=True)
    c, k = sizes[:, None], np.arange(sizes.max() + 1)
    pmf, scores = stats.binom.pmf(k, c, 0.5), (2 * k - c) ** 2 / c * (k <= c)
    tilt = -np.geomspace(0.005, 20, 16) if spread < judged.sum() else np.geomspace(0.005, 0.5, 16)
    moments = special.logsumexp(tilt[:, None, None] * scores, b=pmf, axis=-1) @ tokens
    bound = (moments - tilt * spread).min() - stats.binom.logpmf(n // 2, n, 0.5)
    if bound > np.log(level / 2):
        return []
    ratio = spread / judged.sum()
    return [f"counts vary {ratio:.2g} times as much between the two halves as independent ones do"]


def _matches(
    ids: Ids, lag: int
) -> tuple[Int[np.ndarray, " fours"], Int[np.ndarray, " fours"], int]:
    """Count the matches in each two pairs, before and after the exchange. No draw is reused."""
    starts = np.arange(max(len(ids) - lag, 0))
    starts = np.random.default_rng(0).permutation(starts[starts // lag % 2 == 0])
    one, other = starts[: len(starts) // 2 * 2].reshape(2, -1)
    a, b, c, d = ids[one], ids[one + lag], ids[other], ids[other + lag]
    return (a == b).astype(int) + (c == d), (a == d).astype(int) + (c == b), 2 * len(one)


def _likeliest_period(ids: Ids) -> int:
    """Return the lag at which a random code for each token has its largest autocorrelation."""
    if len(ids) < 4:
        return 1
    tokens, which = np.unique(ids, return_inverse=True)
    code = np.exp(2j * np.pi * np.random.default_rng(0).random(len(tokens)))[which]
    spectrum = fft.fft(code - code.mean(), fft.next_fast_len(2 * len(ids)))
    return 1 + int(fft.ifft(np.abs(spectrum) ** 2).real[1 : len(ids)].argmax())
