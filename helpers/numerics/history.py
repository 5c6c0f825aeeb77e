"""Experiments on whether a call depends on anything but its arguments."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import torch

from helpers.numerics.comparison import compare
from helpers.numerics.finding import Finding, first_change
from helpers.numerics.subject import Batch, CannotRun, Subject

REPEATS = 5
CLEAR_MARGIN = 4  # an earlier call's effect must be this many times the run-to-run noise


def repeatability(subject: Subject) -> Finding | None:
    """Look for `nondeterministic` and `stale-state`.

    State that fades slowly also makes repeats differ a little. So unequal repeats count as
    nondeterminism only if no earlier call has an effect that stands clear of them.
    """
    repeats = [subject.call(subject.requests) for _ in range(REPEATS)]
    noise, unrepeatable = _spread(repeats)
    for label, earlier in _earlier_calls(subject):
        with suppress(CannotRun):
            after = [_after(subject, earlier)]
            if _distance(after[0], repeats[-1]) == 0:
                continue
            after += [_after(subject, earlier) for _ in range(2)]
            spread, unequal = _spread(after)
            effect = min(_distance(outputs, repeats[-1]) for outputs in after)
            if effect > CLEAR_MARGIN * max(noise, spread):
                return _stale(label, after[0], repeats[-1])
            unrepeatable = unrepeatable or unequal
    experiment = "made the same call twice, the first time with none of ours before it"
    return unrepeatable or first_change("stale-state", experiment, repeats[0], subject.baseline)


def lingering_nan(subject: Subject) -> Finding | None:
    """Old values that are masked by multiplying with zero show only when they are NaN."""
    poisoned = [torch.full_like(request, math.nan) for request in subject.requests]
    for earlier in (poisoned, _longer(poisoned)):
        with suppress(CannotRun):
            if found := _stale("a call with NaN", _after(subject, earlier), subject.baseline):
                return found
    return None


def _earlier_calls(subject: Subject) -> Iterator[tuple[str, Batch]]:
    requests = subject.requests
    others = [subject.redrawn(request) for request in requests]
    yield "a call with other values", others
    if subject.floats:
        yield "a call with larger values", [subject.loud(request) for request in requests]
    yield "a call with longer requests", _longer(others)
    yield "a call with more requests", [*others[::-1], *others]
    yield "a call with one short request", [others[0][:1]]


def _longer(batch: Batch) -> Batch:
    return [torch.cat([request, request]) for request in batch]


def _after(subject: Subject, earlier: Batch) -> Batch:
    subject.attempt(earlier)
    return subject.call(subject.requests)


def _stale(label: str, actual: Batch, expected: Batch) -> Finding | None:
    return first_change("stale-state", f"repeated the call after {label}", actual, expected)


def _distance(actual: Batch, expected: Batch) -> float:
    return max(
        compare(a, e).max_abs if a.shape == e.shape else math.inf
        for a, e in zip(actual, expected, strict=True)
    )


def _spread(repeats: list[Batch]) -> tuple[float, Finding | None]:
    """The largest difference between consecutive repeats, and the finding that it makes."""
    a, b = max(pairwise(repeats), key=lambda pair: _distance(*pair))
    experiment = f"made the same call {len(repeats)} times, each after the same preceding call"
    return _distance(a, b), first_change("nondeterministic", experiment, b, a)
