"""Name a common mistake that would give the counts that were seen. It never changes a verdict."""

from collections.abc import Iterator

import numpy as np
from scipy import optimize, special

from helpers.checks.samplers import token_sets
from helpers.checks.samplers.counting import odd_sets, odd_tokens
from helpers.checks.samplers.distribution import Distribution, Ids, PerToken

FIT_RATE = 0.01
LEAST_CUT = 10  # draws that a tail was owed, before we call it cut off


def explanation(law: Distribution, ids: Ids, rate: float) -> str:
    """The first mistake under which the tokens' counts and the tails' would pass, if any."""
    size, n = len(law.p), len(ids)
    for shift in (1, -1):
        counts = np.bincount((ids - shift) % size, minlength=size)
        if ids.min() >= -1 and ids.max() <= size and _fits(law, counts, n, rate):
            return f"the counts fit ids that are too {'high' if shift > 0 else 'low'} by 1"
    if ids.min() < 0 or ids.max() >= size:
        return ""
    counts = np.bincount(ids, minlength=size)
    if counts[law.high == 0].any():
        return ""
    for words, p in _mistakes(law, counts):
        slack = np.divide(law.high - law.low, 2 * law.p, out=np.zeros(size), where=law.p > 0)
        other = Distribution(p, p * (1 - slack).clip(min=0), p * (1 + slack))
        if _fits(other, counts, n, FIT_RATE):
            return f"the counts fit {words}"
    same = counts.max() == n
    return "every draw is one token: look for an argmax, or a seed set before each draw" * bool(
        same
    )


def _mistakes(law: Distribution, counts: PerToken) -> Iterator[tuple[str, PerToken]]:
    kept = np.flatnonzero(counts[law.ranked]).max() + 1
    head = law.p * (law.p >= law.p[law.ranked[kept - 1]])
    if head.any() and counts.sum() * (1 - head.sum()) >= LEAST_CUT:
        words = f"a cut to the likeliest {kept:,} tokens, which loses {1 - head.sum():.2g}"
        yield "greedy decoding" if kept == 1 else words, head / head.sum()
    support = law.p > 0
    logs, seen = np.log(law.p[support]), counts[support]
    if len(logs) > 2:  # a temperature fits any bias between two tokens
        best = optimize.minimize_scalar(
            lambda t: seen.sum() * special.logsumexp(logs / t) - seen @ logs / t, bounds=(0.05, 20)
        ).x
        tempered = np.zeros(len(law.p))
        tempered[support] = special.softmax(logs / best)
        yield f"a temperature {best:.3g} times the one of the probabilities", tempered


def _fits(law: Distribution, counts: PerToken, n: int, rate: float) -> bool:
    if counts[law.high == 0].any() or odd_tokens(law, counts, n, rate):
        return False
    return not odd_sets([token_sets.by_rank(law)], law, counts, n, rate)
