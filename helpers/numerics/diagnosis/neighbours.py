"""Experiments that change values, keep every shape, and allow no tolerance at all."""

import math
from collections.abc import Iterable, Iterator

import torch

from helpers.numerics.diagnosis.batched_function import Batch, CannotRun, Subject
from helpers.numerics.diagnosis.finding import Finding, first_change


def leak(subject: Subject) -> Finding | None:
    """Replace some requests' values and watch the others."""

    def trials() -> Iterator[Finding | CannotRun | None]:
        for replace in subject.replacements():
            for changed, watched in _splits(len(subject.requests)):
                batch = [replace(r) if i in changed else r for i, r in enumerate(subject.requests)]
                experiment = f"replaced the values of {_named(changed)}, keeping every shape"
                try:
                    outputs = _finite_run(subject, batch, subject.baseline)
                    yield first_change("leak", experiment, outputs, subject.baseline, watched)
                except CannotRun as refusal:
                    yield refusal

    return _first_finding(trials())


def nan_spread(subject: Subject) -> Finding | None:
    """Fill some requests with NaN and look for it in the others."""
    if not subject.floats:
        raise CannotRun("token ids cannot be NaN")
    for changed, watched in _splits(len(subject.requests)):
        batch = [r * math.nan if i in changed else r for i, r in enumerate(subject.requests)]
        outputs = subject.attempt(batch)
        reached = [i for i in watched if _not_finite(outputs[i]) > _not_finite(subject.baseline[i])]
        experiment = f"filled {_named(changed)} with NaN"
        if found := first_change("nan-spread", experiment, outputs, subject.baseline, reached):
            return found
    return None


def future_leak(subject: Subject, alone: bool) -> Finding | None:
    """Replace the tokens from some point on and watch the outputs before it.

    With `alone`, each request runs by itself, so that a leak between requests is not blamed on
    the future.
    """
    requests = subject.requests
    if any(len(out) != len(r) for out, r in zip(subject.baseline, requests, strict=True)):
        raise CannotRun("the outputs do not have one row for each token")
    if all(len(request) < 2 for request in requests):
        raise CannotRun("no request has a second token")
    before = [subject.attempt([r])[0] for r in requests] if alone else subject.baseline

    def run(batch: Batch) -> Batch:
        if alone:
            return [_finite_run(subject, [r], [b])[0] for r, b in zip(batch, before, strict=True)]
        return _finite_run(subject, batch, before)

    def trials() -> Iterator[Finding | CannotRun | None]:
        for replace in subject.replacements():
            for share in (0.0, 0.3, 0.5, 1.0):
                cuts = [max(1, min(int(share * len(r)), len(r) - 1)) for r in requests]
                batch = [
                    torch.cat([r[:cut], replace(r)[cut:]])
                    for r, cut in zip(requests, cuts, strict=True)
                ]
                experiment = f"kept the first {cuts} tokens of the requests and replaced the rest"
                try:
                    yield first_change(
                        "future-leak", experiment, _heads(run(batch), cuts), _heads(before, cuts)
                    )
                except CannotRun as refusal:
                    yield refusal

    return _first_finding(trials())


def _splits(count: int) -> list[tuple[list[int], list[int]]]:
    """(changed, watched) groups, split by each bit of the index: every ordered pair occurs."""
    if count < 2:
        raise CannotRun("there is only one request")
    splits = []
    for bit in range((count - 1).bit_length()):
        ones = [i for i in range(count) if i >> bit & 1]
        zeros = [i for i in range(count) if not i >> bit & 1]
        splits += [(zeros, ones), (ones, zeros)]
    return splits


def _finite_run(subject: Subject, batch: Batch, before: Batch) -> Batch:
    """Run, unless our replacement values overflow: that would be the NaN experiment instead."""
    outputs = subject.attempt(batch)
    if sum(map(_not_finite, outputs)) > sum(map(_not_finite, before)):
        raise CannotRun("the replacement values made outputs that are not finite")
    return outputs


def _first_finding(trials: Iterable[Finding | CannotRun | None]) -> Finding | None:
    """The first finding. The experiment counts as run if any of its trials ran."""
    seen = []
    for outcome in trials:
        if isinstance(outcome, Finding):
            return outcome
        seen.append(outcome)
    if seen[0] is not None and None not in seen:
        raise seen[0]
    return None


def _heads(batch: Batch, cuts: list[int]) -> Batch:
    return [rows[:cut] for rows, cut in zip(batch, cuts, strict=True)]


def _not_finite(values: torch.Tensor) -> int:
    return int((~values.float().isfinite()).sum())


def _named(indices: list[int]) -> str:
    shown = ", ".join(map(str, indices[:6])) + (", ..." if len(indices) > 6 else "")
    return f"request{'s' * (len(indices) > 1)} {shown}"
