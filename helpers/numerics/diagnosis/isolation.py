"""Experiments that change some values, keep every shape, and require the rest to be unchanged.

They allow no tolerance, except in a mixture of experts, which `Routing` recognises.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from helpers.numerics.diagnosis.batched_function import Batch, BatchedFunction, Request, Run, upcast
from helpers.numerics.diagnosis.report import DiagnosisBuilder, DiagnosisFinding, first_change
from helpers.numerics.judge import ID_ULPS, Judge, Reference
from helpers.numerics.report import Skip, noting_failure
from helpers.numerics.ties import OpRecorder, Steer, replaying
from helpers.runtime.text import some_of

RESCALE = 64  # makes a leak larger, and leaves the top-k of a linear router as it is


class Trial(NamedTuple):
    """A batch with replaced values, how to run it, and the part of its outputs that must stay."""

    run: Run
    batch: Batch
    watched: Callable[[Batch], Batch]


class Isolation:
    """The experiments for `leak` and `future-leak`."""

    def __init__(self, fn: BatchedFunction, builder: DiagnosisBuilder, dtype: torch.dtype) -> None:
        self.fn, self.builder, self.routing = fn, builder, Routing(fn, dtype)
        self._any_output_changed = False

    def leak(self) -> DiagnosisFinding | None:
        """Replace some requests' values, and watch the other requests."""
        return self._first_finding("leak", self._neighbour_trials(), self.fn.baseline)

    def future_leak(self) -> DiagnosisFinding | None:
        """Replace the tokens from some position on, and watch the outputs before it."""
        fn = self.fn
        if not has_a_row_per_token(fn.baseline, fn.requests):
            raise Skip("the outputs do not have one row for each token")
        if all(len(request) < 2 for request in fn.requests):
            raise Skip("no request has a second token")
        run, before = fn.attempt, fn.baseline
        if "leak" in self.builder.evidence:  # which would be found again in a batch
            run, before = fn.one_by_one, fn.one_by_one(fn.requests)
        return self._first_finding("future-leak", self._suffix_trials(run), before)

    def conclude(self) -> None:
        """Record what the two experiments left open, and any change that was only rounding."""
        for name in ("leak", "future-leak"):
            if name in self.routing.undecided:
                self.builder.inconclusive(name, self.routing.undecided[name])
            elif not self._any_output_changed:
                why = "no output changed with any request's values; does run use its argument?"
                self.builder.inconclusive(name, why)
        if "leak" not in self.builder.evidence:
            self.builder.add(self.routing.rounding)

    def _neighbour_trials(self) -> Iterator[tuple[str, Trial]]:
        requests = self.fn.requests
        for replacement in self._replacements("leak"):
            for changed, _ in _splits(len(requests)):
                batch = _replaced(requests, changed, replacement)
                lengths = [0 if index in changed else None for index in range(len(batch))]
                description = f"replaced the values of {_named(changed)}, keeping every shape"
                yield description, Trial(self.fn.attempt, batch, partial(prefixes, lengths=lengths))

    def _suffix_trials(self, run: Run) -> Iterator[tuple[str, Trial]]:
        requests = self.fn.requests
        for replacement in self._replacements("future-leak"):
            for share in (0.0, 0.3, 0.5, 1.0):
                lengths = [max(1, min(int(share * len(r)), len(r) - 1)) for r in requests]
                batch = [
                    torch.cat([r[:length], replacement(r[length:])]) if length < len(r) else r
                    for r, length in zip(requests, lengths, strict=True)
                ]
                description = f"kept the first {some_of(lengths)} tokens, and replaced the rest"
                yield description, Trial(run, batch, partial(prefixes, lengths=lengths))

    def _replacements(self, name: str) -> Iterator[Callable[[Request], Request]]:
        """Yield the usual replacements, and if those leave it open, some that keep the routing."""
        yield from self.fn.replacements()
        if name in self.routing.undecided:
            yield lambda request: upcast(request).roll(1, 0).to(request.dtype)
            if self.fn.floats:
                yield lambda request: (RESCALE * upcast(request)).to(request.dtype)

    def _first_finding(
        self, name: str, trials: Iterable[tuple[str, Trial]], before: Batch
    ) -> DiagnosisFinding | None:
        """Return the first trial's finding. If no trial could run, raise the first reason."""
        first_skip, any_ran = None, False
        for description, trial in trials:
            try:
                if found := self._run_trial(name, description, trial, before):
                    return found
                any_ran = True
            except Skip as reason:
                self.builder.skip_trial(description, [name], reason)
                first_skip = first_skip or reason
        if first_skip and not any_ran:
            raise first_skip
        return None

    def _run_trial(
        self, name: str, description: str, trial: Trial, before: Batch
    ) -> DiagnosisFinding | None:
        outputs = trial.run(trial.batch)
        actual, expected = trial.watched(outputs), trial.watched(before)
        found = first_change(name, description, actual, expected)
        if found and sum(map(_count_nonfinite, outputs)) > sum(map(_count_nonfinite, before)):
            # After an overflow, this would be the experiment for `nan-spread`.
            raise Skip("the replacement values made outputs that are not finite")
        if not self._any_output_changed:
            self._any_output_changed = _differ(outputs, before)
        return found and self.routing.verdict(found, trial, actual, expected)


def nan_spread(fn: BatchedFunction) -> DiagnosisFinding | None:
    """Fill some requests with NaN, and look for it in the others."""
    if not fn.floats:
        raise Skip("token ids cannot be NaN")
    for changed, watched in _splits(len(fn.requests)):
        batch = _replaced(fn.requests, changed, partial(torch.full_like, fill_value=math.nan))
        outputs = fn.attempt(batch)
        reached = [
            i for i in watched if _count_nonfinite(outputs[i]) > _count_nonfinite(fn.baseline[i])
        ]
        description = f"filled {_named(changed)} with NaN"
        if found := first_change("nan-spread", description, outputs, fn.baseline, reached):
            return found
    return None


class Routing:
    """Tells a leak from the rounding of a mixture of experts.

    Other tokens' values decide how many rows each expert gets, and a matmul with more rows may
    round differently. So a correct model's output can change with a neighbour's values. The
    experiment that decides is to replace those values again, and replay the original routing.

    Attributes:
        rounding: A change that was rounding, if there was one.
        undecided: For each finding that a change could have been, why that stays open.
    """

    def __init__(self, fn: BatchedFunction, dtype: torch.dtype) -> None:
        self.fn, self.dtype = fn, dtype
        self.rounding: DiagnosisFinding | None = None
        self.undecided: dict[str, str] = {}
        self._originals: dict[Run, tuple[OpRecorder, Batch]] = {}

    def verdict(
        self, found: DiagnosisFinding, trial: Trial, actual: Batch, before: Batch
    ) -> DiagnosisFinding | None:
        """Return the finding, unless it is as small as rounding and may be due to the routing."""
        survives: bool | None = True  # a run that cannot be watched is excused nothing
        with noting_failure(self.fn.notes, "replay the routing"):
            survives = self._survives_replay(trial)
        if survives or self._exceeds_rounding(trial, actual, before):
            return found
        description = found.experiment
        if survives is None:
            self.undecided[found.name] = (
                "outputs changed by no more than rounding, in a run whose shapes depend on the "
                "values or cannot be seen, so a leak that small is not ruled out"
            )
        else:
            description += "; with the routing replayed, the outputs are bitwise identical"
        self.rounding = self.rounding or replace(found, name="rounding", experiment=description)
        return None

    def _survives_replay(self, trial: Trial) -> bool | None:
        """Return whether the change remains under the original routing, or None if unknown."""
        if not self.fn.returns_tensors:
            return None
        if trial.run not in self._originals:
            self._originals[trial.run] = _recorded(trial.run, self.fn.requests)
        original, before = self._originals[trial.run]
        changed, _ = _recorded(trial.run, trial.batch)
        if changed.shapes == original.shapes and all(
            torch.equal(a.picked, b.picked)
            for a, b in zip(changed.choices, original.choices, strict=True)
        ):
            return True
        replayed, outputs = _recorded(trial.run, trial.batch, replaying(original.choices))
        if replayed.shapes != original.shapes:
            return None
        return _differ(trial.watched(outputs), trial.watched(before))

    def _exceeds_rounding(self, trial: Trial, actual: Batch, before: Batch) -> bool:
        """Return whether the change is large, as when an expert at capacity drops tokens."""
        fn = self.fn

        def original(seed: int | None) -> Batch:
            return trial.watched(trial.run(fn.perturbed(fn.requests, self.dtype, seed)))

        ulps = 1 if fn.floats else ID_ULPS["layout"]
        judge = Judge(actual, lambda: trial.watched(trial.run(trial.batch)), self.dtype, ulps)
        excess = judge.first_excess([Reference(before, original)])
        fn.notes += judge.notes
        return excess is not None


def has_a_row_per_token(outputs: Batch, requests: Batch) -> bool:
    """Return whether each output is as long as its request."""
    return list(map(len, outputs)) == list(map(len, requests))


def prefixes(batch: Batch, lengths: Iterable[int | None]) -> Batch:
    """Return the first rows of each tensor. A length of None keeps all."""
    return [rows[:length] for rows, length in zip(batch, lengths, strict=True)]


def _recorded(run: Run, batch: Batch, steer: Steer | None = None) -> tuple[OpRecorder, Batch]:
    with OpRecorder(steer) as recorder:
        return recorder, run(batch)


def _replaced(batch: Batch, changed: list[int], replacement: Callable[[Request], Request]) -> Batch:
    return [replacement(request) if i in changed else request for i, request in enumerate(batch)]


def _splits(count: int) -> list[tuple[list[int], list[int]]]:
    """Return (changed, watched) indices, split by each bit, so that every ordered pair occurs."""
    if count < 2:
        raise Skip("there is only one request")
    splits = []
    for bit in range((count - 1).bit_length()):
        ones = [i for i in range(count) if i >> bit & 1]
        zeros = [i for i in range(count) if not i >> bit & 1]
        splits += [(zeros, ones), (ones, zeros)]
    return splits


def _differ(actual: Batch, expected: Batch) -> bool:
    return first_change("leak", "", actual, expected) is not None


def _count_nonfinite(values: Request) -> int:
    return int((~upcast(values).isfinite()).sum())


def _named(indices: list[int]) -> str:
    return f"{'requests' if len(indices) > 1 else 'request'} {some_of(indices, 6)}"
