"""Measure how a model magnifies rounding, while it can still be run, for a trace to keep."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.numerics.distances import as_rows, distance
from helpers.numerics.divergence.sensitivity import Sensitivity
from helpers.numerics.divergence.tracing import MODEL, Call, Place, Trace
from helpers.numerics.tensors import coarsest, is_fp8, is_inexact
from helpers.numerics.ties import Choice, OpRecorder

DRIFTS = 2  # runs in which the nudges travel

# An error over the step that caused it. The first row is for nudges next to the call alone, and
# the second for nudges in every module. The first column is for the whole, the rest for its rows.
Gain = Float[Tensor, "2 whole_and_rows"]
Spot = tuple[Place, bool]  # a tensor that a call made, or if True, was given


class Decision(NamedTuple):
    """A discrete choice, the first call to finish after it, and how far a step moves its scores."""

    choice: Choice
    before: Call
    noise: Float[Tensor, "2 rows"]


class Magnification(NamedTuple):
    gains: dict[Spot, Gain]
    decisions: list[Decision]


def measure(trace: Trace) -> Magnification:
    """Repeat the run with its modules' outputs nudged, and its choices held as they were.

    The nudge is a float16 step at least, since a finer one drowns in the rounding of long sums.
    """
    tensors = [x for values in trace.made.values() for x in values.values()]
    dtypes = set().union(*trace.dtypes.values(), (x.dtype for x in tensors))
    own = coarsest(dtype for dtype in dtypes if not is_fp8(dtype))
    probe = coarsest([own, torch.float16])
    step = torch.finfo(probe).eps
    inputs = [path for path, x in trace.given[MODEL].items() if coarsest([x.dtype]) == own]
    places = {(call, path) for call, made in trace.made.items() for path in made}
    near, far = Sensitivity(trace, places, inputs), Sensitivity(trace, (), inputs)
    far.clean = near.clean
    choices = near.clean[1]
    gains = {spot: torch.zeros(2, 1 + len(as_rows(x))) for spot, x in _floats(trace)}
    noises = [torch.zeros(2, len(choice.scores)) for choice in choices]
    for row, sensitivity, seed in [(0, near, 0), *((1, far, n) for n in range(DRIFTS))]:
        moved, their_choices = sensitivity.moved(probe, seed)
        for spot, values in _floats(trace):
            if (shift := sensitivity.shift(moved, *spot)) is not None:
                gain = gains[spot][row]
                gain.copy_(gain.maximum(_effect(values, shift, probe) / step))
        for noise, before, after in zip(noises, choices, their_choices, strict=False):
            if before.scores.shape == after.scores.shape:
                gap = (after.scores.float() - before.scores.float()).nan_to_num(0, 0, 0)
                noise[row] = noise[row].maximum(gap.abs().amax(1) / step)
        del moved
        sensitivity.moved.cache_clear()  # each run is as large as the trace
    calls = _calls_after_choices(near) if choices else []
    del near.clean, far.clean
    return Magnification(gains, list(map(Decision, choices, calls, noises)))


def _floats(trace: Trace) -> Iterator[tuple[Spot, Tensor]]:
    for given, side in ((False, trace.made), (True, trace.given)):
        for call, tensors in list(side.items()):
            for path, values in tensors.items():
                if is_inexact(values.dtype) and values.numel():
                    yield ((call, path), given), values


def _effect(values: Tensor, shift: Tensor, probe: torch.dtype) -> Float[Tensor, " whole_and_rows"]:
    if values.shape != shift.shape or not shift.any():
        return torch.zeros(())
    found = distance(as_rows(values.to(shift) + shift), as_rows(values), probe)
    return torch.cat([torch.tensor([found.whole]), found.local.float()]).nan_to_num(0, 0, 0)


def _calls_after_choices(sensitivity: Sensitivity) -> list[Call]:
    calls: list[Call] = []

    def note(call: Call, path: str, values: Tensor) -> Tensor:
        calls.extend([call] * (len(watch.choices) - len(calls)))
        return values

    with OpRecorder() as watch:
        Trace(sensitivity.run, note)
    return calls
