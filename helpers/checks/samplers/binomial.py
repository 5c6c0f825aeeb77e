"""The exact test behind every count, and its power.

Among n independent draws, the number that fall in a set of tokens is binomial, whatever the set.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special, stats

from helpers.checks.samplers.distribution import Distribution, PerToken

PerSet = Float[np.ndarray, " sets"]
POWER = 0.9


@dataclass(frozen=True)
class Sets:
    """Sets of tokens.

    Attributes:
        totals: Adds up a value of each token over each set.
        describe: Says what the set of a given number is.
    """

    totals: Callable[[PerToken], PerSet]
    describe: Callable[[int], str]

    def bounds(self, law: Distribution) -> tuple[PerSet, PerSet]:
        """The least and the most probability of each set. What it lacks, the others must have."""
        low, high = self.totals(law.low), self.totals(law.high)
        noise = 1e-12 * (high > 0)  # of a float64 sum
        least = np.maximum(low, 1 - (law.high.sum() - high)) - noise
        most = np.minimum(high, 1 - (law.low.sum() - low)) + noise
        return least.clip(0, 1), most.clip(0, 1)


def chance_of(seen: Int[np.ndarray, " sets"], n: int, least: PerSet, most: PerSet) -> PerSet:
    """Two-sided p-values: twice the exact tail, at the probability that best excuses each count."""
    tail = np.ones(len(seen))
    over, under = seen > n * most, seen < n * least
    tail[over] = special.betainc(seen[over], n - seen[over] + 1, most[over])
    tail[under] = special.betainc(n - seen[under], seen[under] + 1, 1 - least[under])
    return np.minimum(2 * tail, 1)


def visible(n: int, least: PerSet, most: PerSet, level: PerSet) -> tuple[PerSet, PerSet]:
    """The true probabilities, below and above, that a test at `level` rejects with `POWER`.

    NaN means that there is none, as for a token so rare that it is no surprise never to see it.
    """
    few = stats.binom.ppf(level / 2, n, least) - 1
    many = n - stats.binom.ppf(level / 2, n, 1 - most) + 1
    return stats.beta.isf(POWER, few + 1, n - few), stats.beta.ppf(POWER, many, n - many + 1)


def missed_if_absent(n: int, least: PerSet, level: PerSet | float) -> Bool[np.ndarray, " sets"]:
    """Which sets could go undrawn without an alarm."""
    return 2 * (1 - least) ** n > level
