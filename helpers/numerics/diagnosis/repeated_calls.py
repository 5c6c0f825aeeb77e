"""Experiments on whether a call depends on anything but its arguments."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch

from helpers.numerics.comparison import compare
from helpers.numerics.diagnosis.batched_function import Batch, Subject, doubled
from helpers.numerics.diagnosis.failed_calls import CannotRun
from helpers.numerics.diagnosis.finding import DiagnosisFinding, first_change
from helpers.numerics.diagnosis.growth import growing_state

REPEATS = 5
CLEAR_MARGIN = 4  # an earlier call's effect must be this many times the run-to-run noise
GROUPS = (0, 1, 1, 0, 1, 0, 0, 0, 1, 1, 0, 1, 0, 1, 1, 0)  # an order that no drift or cycle follows
GROUP_MARGIN = 1.2  # or each output this many times further from the other group than from its own


class _StoppedWorking(Exception):
    """The call that worked at first has raised an error."""


def repeatability(subject: Subject) -> DiagnosisFinding | None:
    """Look for `nondeterministic` and `stale-state`."""
    try:
        return _compare_repeats(subject)
    except _StoppedWorking as error:
        return DiagnosisFinding("stale-state", str(error), 0, 0, None)


def _compare_repeats(subject: Subject) -> DiagnosisFinding | None:
    """State that fades slowly also makes repeats differ.

    So unequal repeats count as nondeterminism only if no earlier call has an effect that stands
    clear of them.
    """
    again = partial(_again, subject)
    repeats = [again() for _ in range(REPEATS)]
    noise, unrepeatable = _spread(repeats)
    if unrepeatable and (grows := growing_state([subject.baseline, *repeats], again)):
        return grows
    for label, earlier in _earlier_calls(subject):
        with subject.trying(f"made {label}", "stale-state"):
            after = [_after(subject, earlier)]
            if _distance(after[0], repeats[-1]) == 0:
                continue
            after += [_after(subject, earlier) for _ in range(2)]
            spread, unequal = _spread(after)
            effect = min(_distance(outputs, repeats[-1]) for outputs in after)
            if effect > CLEAR_MARGIN * max(noise, spread):
                return _stale(label, after[0], repeats[-1])
            unrepeatable = unrepeatable or unequal
    if unrepeatable:
        slowly = None if noise else growing_state([], again)
        return slowly or _sorts_by_earlier_call(subject) or unrepeatable
    experiment = "made the same call twice, the first time with none of ours before it"
    return first_change("stale-state", experiment, repeats[0], subject.baseline)


def _sorts_by_earlier_call(subject: Subject) -> DiagnosisFinding | None:
    """State that lingers for many calls never repeats, yet outputs group by the call before."""
    earlier = [subject.requests, [subject.redrawn(request) for request in subject.requests]]
    try:
        outputs = [_after(subject, earlier[group]) for group in GROUPS]
    except CannotRun:
        return None
    if len({tuple(output.shape for output in batch) for batch in outputs}) > 1:
        return None
    points = torch.stack([torch.cat([x.double().flatten().cpu() for x in b]) for b in outputs])
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    same = torch.tensor(GROUPS)[:, None] == torch.tensor(GROUPS)
    to_own = (distances * same).sum(1) / (same.sum(1) - 1)
    to_other = (distances * ~same).sum(1) / (~same).sum(1)
    if (to_other > GROUP_MARGIN * to_own).all():
        return _stale("a call with other values", outputs[-2], outputs[-1])
    return None


def lingering_nan(subject: Subject) -> DiagnosisFinding | None:
    """Old values that are masked by multiplying with zero show only when they are NaN."""
    poisoned = [torch.full_like(request, math.nan) for request in subject.requests]
    for earlier in (poisoned, doubled(poisoned)):
        with subject.trying("made a call with NaN", "stale-state"):
            subject.attempt(earlier)
            if found := last_repeat(subject, "a call with NaN"):
                return found
    return None


def last_repeat(subject: Subject, after: str) -> DiagnosisFinding | None:
    """Make the first call again, and return `stale-state` if it now fails or differs."""
    try:
        return _stale(after, _again(subject), subject.baseline)
    except _StoppedWorking as error:
        return DiagnosisFinding("stale-state", f"after {after}, {error}", 0, 0, None)


def _earlier_calls(subject: Subject) -> Iterator[tuple[str, Batch]]:
    requests = subject.requests
    others = [subject.redrawn(request) for request in requests]
    yield "a call with other values", others
    if subject.floats:
        yield "a call with larger values", [subject.loud(request) for request in requests]
    yield "a call with longer requests", doubled(others)
    yield "a call with more requests", [*others[::-1], *others]
    yield "a call with one short request", [others[0][:1]]


def _after(subject: Subject, earlier: Batch) -> Batch:
    subject.attempt(earlier)
    return _again(subject)


def _again(subject: Subject) -> Batch:
    try:
        return subject.attempt(subject.requests)
    except CannotRun as error:
        raise _StoppedWorking(f"repeated the call that had worked, and {error}") from error


def _stale(label: str, actual: Batch, expected: Batch) -> DiagnosisFinding | None:
    return first_change("stale-state", f"repeated the call after {label}", actual, expected)


def _distance(actual: Batch, expected: Batch) -> float:
    return max(
        compare(a, e).max_abs if a.shape == e.shape else math.inf
        for a, e in zip(actual, expected, strict=True)
    )


def _spread(repeats: list[Batch]) -> tuple[float, DiagnosisFinding | None]:
    """The largest difference between consecutive repeats, and the finding that it makes."""
    a, b = max(pairwise(repeats), key=lambda pair: _distance(*pair))
    experiment = f"made the same call {len(repeats)} times, each after the same preceding call"
    return _distance(a, b), first_change("nondeterministic", experiment, b, a)
