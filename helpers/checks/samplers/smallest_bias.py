"""The smallest biases that a number of draws would reveal."""

from dataclasses import dataclass

import numpy as np

from helpers.checks.samplers import token_sets
from helpers.checks.samplers.binomial import POWER, missed_if_absent, visible
from helpers.checks.samplers.distribution import Distribution
from helpers.checks.samplers.sampler_report import SHARES

EXACT_RANKS = 256


@dataclass(frozen=True)
class Sensitivity:
    """See `SamplerReport` for the first two. The loss of a rare token would not show."""

    smallest_bias: float
    smallest_cut: float | None
    rare_tokens: int
    rare_mass: float


def sensitivity_of(law: Distribution, n: int, rate: float) -> Sensitivity:
    levels = token_sets.token_levels(law, rate * SHARES["tokens"])[law.ranked]
    least, most = (bound[law.ranked] for bound in token_sets.EACH_TOKEN.bounds(law))
    p = law.p[law.ranked]
    # Rarer tokens go in bands of 1% in probability, and each band is judged by its worst ends.
    steps = np.flatnonzero(np.diff(np.floor(100 * np.log(p.clip(min=1e-12))))) + 1
    first = np.union1d(np.arange(min(len(p), EXACT_RANKS)), steps)
    last = np.r_[first[1:], len(p)] - 1
    below, above = visible(n, least[last], most[first], levels[last])
    shifts = np.r_[p[first] - np.nan_to_num(below), np.nan_to_num(above, nan=1) - p[last]]
    one_stray_draw = 1 - (1 - POWER) ** (1 / n)
    rare = missed_if_absent(n, least, levels) & (p > 0)
    return Sensitivity(
        max(float(shifts.max()), one_stray_draw),
        _smallest_cut(law, n, rate),
        int(rare.sum()),
        float(p[rare].sum()),
    )


def _smallest_cut(law: Distribution, n: int, rate: float) -> float | None:
    sets, tails = token_sets.by_rank(law), len(token_sets.cuts_of(law))
    least, _ = sets.bounds(law)
    level = rate * SHARES["head-or-tail"] / max(len(least), 1)
    masses = sets.totals(law.p)[:tails][~missed_if_absent(n, least[:tails], level)]
    return float(masses.min()) if len(masses) else None
