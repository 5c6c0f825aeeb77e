"""`check_sampler`."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from helpers.checks.samplers.binomial import POWER
from helpers.checks.samplers.counting import (
    counts_of,
    odd_groups,
    odd_scatter,
    odd_tokens,
)
from helpers.checks.samplers.distribution import Distribution, Ids, read_distribution
from helpers.checks.samplers.drawing import collect
from helpers.checks.samplers.explaining import explanation
from helpers.checks.samplers.repetition import could_see_repeats, repeats_in
from helpers.checks.samplers.sampler_report import (
    FINDINGS,
    SHARES,
    SHOWN,
    Count,
    SamplerFinding,
    SamplerReport,
)
from helpers.checks.samplers.smallest_bias import Sensitivity, sensitivity_of
from helpers.runtime.errors import InputError
from helpers.runtime.text import counted

Names = Sequence[str] | Mapping[int, str] | Callable[[int], str]
BLIND = 0.25  # a check that would miss a bias as large as this has seen nothing
NEED_INDEPENDENCE = ("too-often", "too-seldom", "head-or-tail", "id-range", "scattered")


def check_sampler(
    draw: Callable[[int], Any],
    probabilities: Any,
    *,
    draws: int = 200_000,
    batch: int | None = None,
    false_alarm_rate: float = 1e-3,
    names: Names | None = None,
    dtype: torch.dtype | None = None,
) -> SamplerReport:
    """Decide whether a sampler's draws are independent, and follow a distribution.

    Args:
        draw: `draw(n)` returns n token ids, as a tensor on any device, an array or a list. It is
            called at least twice, so seed its generator outside it.
        probabilities: One for each token, after any temperature, top-k and top-p.
        draws: How many to take. Four times as many show a bias half as large.
        batch: The most to ask for in one call. The default is half of them.
        false_alarm_rate: The most often that a right sampler may fail.
        names: The tokens' names for the report: a list, a mapping, or a function of an id.
        dtype: What the probabilities were rounded to. By default, their dtype and values decide.

    Raises:
        InputError: If an argument or what `draw` returns cannot be used, or if nothing was found
            and the draws were too few to find anything.
    """
    law = read_distribution(probabilities, dtype)
    _check_arguments(draw, draws, batch, false_alarm_rate, names, len(law.p))
    draws, rate = int(draws), float(false_alarm_rate)
    batch = int(min(batch or draws, (draws + 1) // 2))
    ids = collect(draw, draws, batch)
    counts = counts_of(ids, law)
    found = _strays(law, ids)
    reasons: dict[str, str] = {}
    if repeats := repeats_in(ids, batch, rate * SHARES["repeats"]):
        found.append(SamplerFinding("repeats", tuple(repeats)))
        reasons |= dict.fromkeys(NEED_INDEPENDENCE, "only independent draws can be counted")
    else:
        if found:  # a stray draw is missing from every set, so count the others alone
            kept = ids[np.isin(ids, np.flatnonzero(law.p))]
            found += _biases(law, kept, rate) if len(kept) > 1 else []
        elif (found := _biases(law, ids, rate)) and _fits_a_float32_sum(law, ids, rate):
            found = [SamplerFinding("rounding", found[-1].seen)]
        if not could_see_repeats(law, draws, rate * SHARES["repeats"]):
            reasons["repeats"] = "too few draws differ from each other; raise draws="
    reach = sensitivity_of(law, draws, rate)
    passed = all(one.name == "rounding" for one in found)
    if passed and reach.smallest_bias > BLIND:
        raise InputError(
            f"too few draws to see anything: with {draws:,}, a token's probability could be off by "
            f"{reach.smallest_bias:.2g} unnoticed. Pass draws={_enough(law, draws, rate)} at the "
            "very least, and thousands if you can"
        )
    evidence = {one.name: _named(one, names) for one in found}
    return SamplerReport(
        {name: evidence[name] for name in FINDINGS if name in evidence},
        reasons,
        _covered(law, draws, batch, rate, reach),
        _notes(law, reach, passed),
        draws=draws,
        counts=counts,
        false_alarm_rate=rate,
        smallest_bias=reach.smallest_bias,
        smallest_cut=reach.smallest_cut,
        power=POWER,
        explanation="" if passed or repeats else explanation(law, ids, rate),
    )


def _check_arguments(draw: Any, draws: Any, batch: Any, rate: Any, names: Any, size: int) -> None:
    if not callable(draw):
        raise InputError(f"draw must be a function of n, not a {type(draw).__name__}")
    for name, value in {"draws": draws, "batch": 1 if batch is None else batch}.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
            raise InputError(f"{name} must be a positive integer, not {value!r}")
    if not isinstance(rate, Real) or not 1e-30 <= float(rate) < 1:
        raise InputError(f"false_alarm_rate must be at least 1e-30 and below 1, not {rate!r}")
    if isinstance(names, Mapping):
        if not all(isinstance(key, Integral) for key in names):
            raise InputError("names must map ids to names, and not names to ids")
    elif not (
        names is None or callable(names) or (isinstance(names, Sized) and len(names) == size)
    ):
        raise InputError(f"names must have one name for each of the {size:,} tokens")


def _strays(law: Distribution, ids: Ids) -> list[SamplerFinding]:
    """Draws that should never happen."""
    n, size = len(ids), len(law.p)
    outside = (ids < 0) | (ids >= size)
    strays = {"outside-vocabulary": ids[outside]}
    strays["outside-support"] = ids[~outside][law.p[ids[~outside]] == 0]
    found = []
    for name, drawn in strays.items():
        tokens, times = np.unique(drawn, return_counts=True)
        order = np.argsort(-times, kind="stable")
        if seen := tuple(Count(f"token {tokens[i]}", int(times[i]), 0, n, 0) for i in order):
            found.append(SamplerFinding(name, seen, tuple(tokens[order].tolist())))
    return found


def _fits_a_float32_sum(law: Distribution, ids: Ids, rate: float) -> bool:
    summed = law.summed_in_float32()
    quickly_refused = odd_tokens(summed, counts_of(ids, law), len(ids), rate)
    return not quickly_refused and not _biases(summed, ids, rate)


def _biases(law: Distribution, ids: Ids, rate: float) -> list[SamplerFinding]:
    counts = counts_of(ids, law)
    tokens = odd_tokens(law, counts, len(ids), rate)
    found = []
    for name, over in {"too-often": True, "too-seldom": False}.items():
        odd = {t: c for t, c in tokens.items() if law.p[t] and (c.seen > c.expected) == over}
        found.append(SamplerFinding(name, tuple(odd.values()), tuple(odd)))
    groups = odd_groups(law, counts, len(ids), rate)
    # A biased token biases every set that holds it, so report only sets that say more.
    if tokens and groups["id-range"]:
        mended = counts.copy()
        mended[list(tokens)] = (len(ids) * law.p[list(tokens)]).round()
        if not odd_groups(law, mended, len(ids), rate)["id-range"]:
            del groups["id-range"]
    clearest = max((count.surprise for count in tokens.values()), default=0.0)
    for name, sets in groups.items():
        if sets and sets[0].surprise > clearest:
            found.append(SamplerFinding(name, tuple(sets)))
            clearest = sets[0].surprise
    if not any(one.seen for one in found):
        found.append(SamplerFinding("scattered", tuple(odd_scatter(law, ids, rate))))
    return [one for one in found if one.seen]


def _named(finding: SamplerFinding, names: Names | None) -> SamplerFinding:
    if names is None or finding.name == "outside-vocabulary":
        return finding
    seen = list(finding.seen)
    for i, (token, count) in enumerate(zip(finding.tokens[:SHOWN], seen, strict=False)):
        if isinstance(count, Count) and (not isinstance(names, Mapping) or token in names):
            name = names(token) if callable(names) else names[token]
            seen[i] = replace(count, what=f"{count.what} {str(name)!r}")
    return replace(finding, seen=tuple(seen))


def _enough(law: Distribution, draws: int, rate: float) -> int:
    while sensitivity_of(law, draws, rate).smallest_bias > BLIND:
        draws *= 2
    return draws


def _covered(law: Distribution, draws: int, batch: int, rate: float, reach: Sensitivity) -> str:
    lines = [
        f"{draws:,} draws in {counted(-(-draws // batch), 'call')}, over "
        f"{counted(len(law.p), 'token')}",
        f"false-alarm rate: at most 1 in {1 / rate:,.{0 if rate < 0.1 else 1}f}",
        f"smallest bias: any one token's probability off by {reach.smallest_bias:.2g} is found "
        f"at least {POWER:.0%} of the time",
    ]
    if reach.smallest_cut is not None:
        lines.append(f"smallest cut: a lost tail that holds {reach.smallest_cut:.2g} is found")
    return "\n  ".join(lines)


def _notes(law: Distribution, reach: Sensitivity, passed: bool) -> tuple[str, ...]:
    notes = [law.note] if law.note else []
    if passed and reach.rare_tokens:
        notes.append(
            f"the loss of any one of the rarest {counted(reach.rare_tokens, 'token')}, which hold "
            f"{reach.rare_mass:.2g} in all, would not show; raise draws= to see more"
        )
    return tuple(notes)
