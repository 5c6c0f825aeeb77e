"""Experiments that change values, keep every shape, and allow no tolerance at all."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from helpers.numerics.diagnosis.batched_function import Batch, Request, Subject, widened
from helpers.numerics.diagnosis.failed_calls import CannotRun
from helpers.numerics.diagnosis.finding import DiagnosisFinding, first_change
from helpers.numerics.diagnosis.routing import Routing, Trial
from helpers.runtime.text import some_of

Outcome = DiagnosisFinding | CannotRun | None


def leak(subject: Subject, routing: Routing | None = None) -> DiagnosisFinding | None:
    """Replace some requests' values and watch the others."""
    routing = routing or Routing(subject, subject.baseline[0].dtype)

    def trials() -> Iterator[Outcome]:
        for replace in routing.replacements("leak"):
            for changed, watched in _splits(len(subject.requests)):
                batch = _with(subject.requests, changed, replace)
                experiment = f"replaced the values of {_named(changed)}, keeping every shape"
                cuts = [None if index in watched else 0 for index in range(len(batch))]
                trial = Trial(subject.attempt, batch, partial(_heads, cuts=cuts))
                yield _outcome("leak", experiment, trial, subject.baseline, routing)

    return _first_finding(trials())


def nan_spread(subject: Subject) -> DiagnosisFinding | None:
    """Fill some requests with NaN and look for it in the others."""
    if not subject.floats:
        raise CannotRun("token ids cannot be NaN")
    for changed, watched in _splits(len(subject.requests)):
        batch = _with(subject.requests, changed, lambda r: torch.full_like(r, math.nan))
        outputs = subject.attempt(batch)
        reached = [
            i for i in sorted(watched) if _not_finite(outputs[i]) > _not_finite(subject.baseline[i])
        ]
        experiment = f"filled {_named(changed)} with NaN"
        if found := first_change("nan-spread", experiment, outputs, subject.baseline, reached):
            return found
    return None


def future_leak(
    subject: Subject, alone: bool, routing: Routing | None = None
) -> DiagnosisFinding | None:
    """Replace the tokens from some point on and watch the outputs before it.

    With `alone`, each request runs by itself, so that a leak between requests is not blamed on
    the future.
    """
    requests = subject.requests
    if any(len(out) != len(r) for out, r in zip(subject.baseline, requests, strict=True)):
        raise CannotRun("the outputs do not have one row for each token")
    if all(len(request) < 2 for request in requests):
        raise CannotRun("no request has a second token")
    routing = routing or Routing(subject, subject.baseline[0].dtype)
    run = subject.one_by_one if alone else subject.attempt
    before = run(requests) if alone else subject.baseline

    def trials() -> Iterator[Outcome]:
        for replace in routing.replacements("future-leak"):
            for share in (0.0, 0.3, 0.5, 1.0):
                cuts = [max(1, min(int(share * len(r)), len(r) - 1)) for r in requests]
                batch = [
                    torch.cat([r[:cut], replace(r[cut:])]) if cut < len(r) else r
                    for r, cut in zip(requests, cuts, strict=True)
                ]
                experiment = f"kept the first {some_of(cuts)} tokens, and replaced the rest"
                trial = Trial(run, batch, partial(_heads, cuts=cuts))
                yield _outcome("future-leak", experiment, trial, before, routing)

    return _first_finding(trials())


def _outcome(name: str, experiment: str, trial: Trial, before: Batch, routing: Routing) -> Outcome:
    """If our replacement values overflow, that is the NaN experiment instead."""
    try:
        outputs = trial.run(trial.batch)
        actual, expected = trial.watched(outputs), trial.watched(before)
        found = first_change(name, experiment, actual, expected)
        if found and sum(map(_not_finite, outputs)) > sum(map(_not_finite, before)):
            raise CannotRun("the replacement values made outputs that are not finite")
    except CannotRun as reason:
        routing.subject.left_out(experiment, [name], reason)
        return reason
    routing.responds = routing.responds or first_change(name, "", outputs, before) is not None
    return found and routing.verdict(found, trial, actual, expected)


def _with(batch: Batch, changed: set[int], replace: Callable[[Request], Request]) -> Batch:
    return [replace(request) if i in changed else request for i, request in enumerate(batch)]


def _splits(count: int) -> list[tuple[set[int], set[int]]]:
    """(changed, watched) groups, split by each bit of the index: every ordered pair occurs."""
    if count < 2:
        raise CannotRun("there is only one request")
    splits = []
    for bit in range((count - 1).bit_length()):
        ones = {i for i in range(count) if i >> bit & 1}
        zeros = set(range(count)) - ones
        splits += [(zeros, ones), (ones, zeros)]
    return splits


def _first_finding(trials: Iterable[Outcome]) -> DiagnosisFinding | None:
    """Return the first finding. If no trial ran, raise the reason of the first."""
    seen = []
    for outcome in trials:
        if isinstance(outcome, DiagnosisFinding):
            return outcome
        seen.append(outcome)
    if seen[0] is not None and None not in seen:
        raise seen[0]
    return None


def _heads(batch: Batch, cuts: Iterable[int | None]) -> Batch:
    return [rows[:cut] for rows, cut in zip(batch, cuts, strict=True)]


def _not_finite(values: torch.Tensor) -> int:
    return int((~widened(values).isfinite()).sum())


def _named(indices: set[int]) -> str:
    return f"request{'s' * (len(indices) > 1)} {some_of(sorted(indices), 6)}"
