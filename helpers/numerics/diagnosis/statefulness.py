"""Experiments on whether a call depends on anything but its arguments."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Float64
from torch import Tensor

from helpers.numerics.comparison import compare
from helpers.numerics.diagnosis.batched_function import (
    Batch,
    BatchedFunction,
    CallFailed,
    as_vector,
    doubled,
)
from helpers.numerics.diagnosis.report import DiagnosisBuilder, DiagnosisFinding, first_change
from helpers.numerics.modes import EagerDispatchMode
from helpers.numerics.nested import tensors_in
from helpers.numerics.report import noting_failure

REPEATS = 5
CLEAR_MARGIN = 4  # an earlier call's effect must be this many times the run-to-run noise
DRIFT_CALLS = 12
PERMUTATIONS = 2000  # the real order must beat them all, so noise passes for drift once in 2,000
GROWTH_CALLS = 8  # noise rises through all of these once in 40,320
GROUPS = (0, 1, 1, 0, 1, 0, 0, 0, 1, 1, 0, 1, 0, 1, 1, 0)  # an order that no drift or cycle follows
GROUP_MARGIN = 1.2  # each output must be this much further from the other group than from its own


class _StoppedWorking(Exception):
    """The call that worked at first has raised an error."""


class Statefulness:
    """The experiments for `nondeterministic` and `stale-state`."""

    def __init__(self, fn: BatchedFunction, builder: DiagnosisBuilder) -> None:
        self.fn, self.builder = fn, builder

    def repeatability(self) -> DiagnosisFinding | None:
        """Repeat the first call, by itself and after several other calls."""
        try:
            return self._compare_repeats()
        except _StoppedWorking as error:
            return DiagnosisFinding("stale-state", str(error))

    def lingering_nan(self) -> DiagnosisFinding | None:
        """Repeat the first call after one with NaN, which a mask that multiplies by zero keeps."""
        poisoned = [torch.full_like(request, math.nan) for request in self.fn.requests]
        for earlier in (poisoned, doubled(poisoned)):
            with self.builder.trial("made a call with NaN", "stale-state"):
                self.fn.attempt(earlier)
                if found := self.repeat_after("a call with NaN"):
                    return found
        return None

    def repeat_after(self, earlier: str) -> DiagnosisFinding | None:
        """Make the first call again, and return `stale-state` if it now fails or differs."""
        try:
            return _stale(earlier, self._repeat(), self.fn.baseline)
        except _StoppedWorking as error:
            return DiagnosisFinding("stale-state", f"after {earlier}, {error}")

    def _compare_repeats(self) -> DiagnosisFinding | None:
        """Return `nondeterministic` for unequal repeats only if state does not explain them."""
        repeats = [self._repeat() for _ in range(REPEATS)]
        noise, unrepeatable = _spread(repeats)
        if unrepeatable and (found := self._growing_state([self.fn.baseline, *repeats])):
            return found
        for label, earlier in self._earlier_calls():
            with self.builder.trial(f"made {label}", "stale-state"):
                after = [self._repeat(earlier)]
                if _max_abs(after[0], repeats[-1]) == 0:
                    continue
                after += [self._repeat(earlier) for _ in range(2)]
                spread, unequal = _spread(after)
                effect = min(_max_abs(outputs, repeats[-1]) for outputs in after)
                if effect > CLEAR_MARGIN * max(noise, spread):
                    return _stale(label, after[0], repeats[-1])
                unrepeatable = unrepeatable or unequal
        if not unrepeatable:
            description = "made the same call twice, the first time with none of ours before it"
            return first_change("stale-state", description, repeats[0], self.fn.baseline)
        if not noise and (found := self._growing_state([])):  # it took until now to show
            return found
        return self._fading_state() or unrepeatable

    def _earlier_calls(self) -> Iterator[tuple[str, Batch]]:
        fn = self.fn
        others = [fn.resampled(request) for request in fn.requests]
        yield "a call with other values", others
        if fn.floats:
            yield "a call with larger values", [fn.large_noise(request) for request in fn.requests]
        yield "a call with longer requests", doubled(others)
        yield "a call with more requests", [*others[::-1], *others]
        yield "a call with one short request", [others[0][:1]]

    def _growing_state(self, latest: list[Batch]) -> DiagnosisFinding | None:
        """Look for state that grows with each call. `latest` has the outputs of earlier repeats."""
        outputs = latest + [self._repeat() for _ in range(DRIFT_CALLS - len(latest))]
        if _drifts(outputs):
            sign = "its output drifts further with each"
        elif self._sizes_grow():
            sign = "its tensors or offsets grow with each"
        else:
            return None
        description = f"made the same call {DRIFT_CALLS} times, and {sign}"
        return first_change("stale-state", description, outputs[-1], outputs[0])

    def _sizes_grow(self) -> bool:
        """Return whether each call works with larger sizes, as with a cache that is never reset."""
        with noting_failure(self.builder.notes, "watch the sizes of the tensors"):
            previous = -math.inf
            for _ in range(GROWTH_CALLS):
                with _SizeCounter() as counter:
                    self._repeat()
                if counter.total <= previous:
                    return False
                previous = counter.total
            return True
        return False

    def _fading_state(self) -> DiagnosisFinding | None:
        """Look for state that lasts for many calls: outputs then cluster by the call before."""
        earlier = [self.fn.requests, [self.fn.resampled(request) for request in self.fn.requests]]
        with self.builder.trial("alternated two preceding calls", "stale-state"):
            outputs = [self._repeat(earlier[group]) for group in GROUPS]
            if (distances := _pairwise_distances(outputs)) is None:
                return None
            groups = torch.tensor(GROUPS, device="cpu")
            same = groups[:, None] == groups
            to_own = (distances * same).sum(1) / (same.sum(1) - 1)
            to_other = (distances * ~same).sum(1) / (~same).sum(1)
            if (to_other > GROUP_MARGIN * to_own).all():
                return _stale("a call with other values", outputs[-2], outputs[-1])
        return None

    def _repeat(self, earlier: Batch | None = None) -> Batch:
        """Make the first call again, after one on the `earlier` batch if there is one."""
        if earlier is not None:
            self.fn.attempt(earlier)
        try:
            return self.fn.attempt(self.fn.requests)
        except CallFailed as error:
            raise _StoppedWorking(f"repeated the call that had worked, and {error}") from error


class _SizeCounter(EagerDispatchMode):
    """Adds up the sizes of a run's tensors, and the integers that it works with."""

    total = 0

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.total += sum(value for value in args if type(value) is int)
        for _, output in tensors_in(result):
            self.total += output.numel()
            # Fused attention returns an RNG seed and offset, which may be uninitialised.
            if output.dtype in (torch.int32, torch.int64) and "attention" not in name:
                self.total += int(output.sum())
        return result


def _drifts(outputs: list[Batch]) -> bool:
    """Return whether calls that are closer in time are more alike, by a permutation test."""
    if (distances := _pairwise_distances(outputs)) is None:
        return False
    ranks = distances.unique(return_inverse=True)[1].double()
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(1 + PERMUTATIONS, len(outputs), generator=generator, device="cpu")
    orders = draws.argsort(dim=1).double()
    orders[0] = torch.arange(len(outputs), device="cpu")
    agreement = ((orders[:, :, None] - orders[:, None]).abs() * ranks).sum((1, 2))
    return bool(agreement[0] > agreement[1:].max())


def _pairwise_distances(outputs: list[Batch]) -> Float64[Tensor, "calls calls"] | None:
    """Return the L2 distance between each two calls' outputs, or None if their sizes differ."""
    vectors = [as_vector(batch).nan_to_num(0.0, 0.0, 0.0) for batch in outputs]
    if len({len(vector) for vector in vectors}) > 1:
        return None
    points = torch.stack(vectors)
    return torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")


def _stale(earlier: str, actual: Batch, expected: Batch) -> DiagnosisFinding | None:
    return first_change("stale-state", f"repeated the call after {earlier}", actual, expected)


def _max_abs(actual: Batch, expected: Batch) -> float:
    return max(
        compare(a, e).max_abs if a.shape == e.shape else math.inf
        for a, e in zip(actual, expected, strict=True)
    )


def _spread(repeats: list[Batch]) -> tuple[float, DiagnosisFinding | None]:
    """Return the largest difference between consecutive repeats, and its finding."""
    a, b = max(pairwise(repeats), key=lambda pair: _max_abs(*pair))
    description = f"made the same call {len(repeats)} times, each after the same preceding call"
    return _max_abs(a, b), first_change("nondeterministic", description, b, a)
