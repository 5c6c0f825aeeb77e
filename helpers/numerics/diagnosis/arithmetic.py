"""Experiments that change the arithmetic, and so must allow for rounding."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from jaxtyping import Float64
from torch import Tensor

from helpers.numerics.comparison import as_tensor, compare
from helpers.numerics.diagnosis.batched_function import Batch, CannotRun, Request, Subject
from helpers.numerics.diagnosis.finding import Finding, first_change
from helpers.numerics.diagnosis.jitter import Jitter
from helpers.numerics.tolerance import ONE_ROW, allowance, nudged, relative_error, row_errors

# Token ids cannot be nudged, so they start from fixed allowances, in steps of the dtype.
ID_STEPS = {"layout": 5, "inaccurate": 12}
WHOLE_GROWTH = 3  # an output may be off by this many times the effect of one step
TOKEN_GROWTH = 8  # and one token, whose error scatters more, by this many
JITTERS = 3


def run_alone(subject: Subject) -> Batch:
    if len(subject.requests) < 2:
        raise CannotRun("there is only one request")
    return [subject.attempt([request])[0] for request in subject.requests]


def batching(subject: Subject, alone: Batch, dtype: torch.dtype) -> Finding | None:
    """Tell `rounding` from `layout` by how far batched results lie from those run alone."""
    experiment = "ran each request alone and in the batch"
    differs = first_change("rounding", experiment, subject.baseline, alone)
    if differs is None:
        return None

    def one(request: Request) -> Request:
        return subject.attempt([request])[0]

    return _beyond("layout", experiment, subject, subject.baseline, alone, one, dtype) or differs


def against_oracle(
    subject: Subject, outputs: Batch, oracle: Callable[[Any], Any], dtype: torch.dtype
) -> Finding | None:
    """Look for `inaccurate`.

    The allowance follows the oracle's sensitivity and not the subject's, since an unstable
    formula would otherwise excuse itself.
    """

    def ask(request: Request) -> Request:
        return torch.atleast_1d(as_tensor(oracle(subject.as_given(request)))).clone()

    right = [ask(request) for request in subject.requests]
    for index, (output, answer) in enumerate(zip(outputs, right, strict=True)):
        if output.shape != answer.shape:
            raise ValueError(
                f"for request {index}, run gives shape {tuple(output.shape)} "
                f"and the oracle gives {tuple(answer.shape)}"
            )
    return _beyond("inaccurate", "compared with the oracle", subject, outputs, right, ask, dtype)


def _beyond(
    name: str,
    experiment: str,
    subject: Subject,
    actual: Batch,
    expected: Batch,
    function: Callable[[Request], Request],
    dtype: torch.dtype,
) -> Finding | None:
    """A finding at the first token whose error is beyond rounding. `function` made `expected`."""
    limit = _limit(subject, function, expected, dtype, ID_STEPS[name])
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        if a.shape != e.shape:
            return first_change(name, experiment, actual, expected, [index])
        if (error := relative_error(a, e)) <= limit:
            continue
        rows = row_errors(a, e)
        if dtype.is_floating_point and not subject.floats:
            whole, by_token = _jitter_effect(function, subject.requests[index], e, dtype)
            unexplained = rows.where(rows > TOKEN_GROWTH * by_token, 0.0)
            whole_is_explained = compare(a, e).rel_l2 <= max(limit, WHOLE_GROWTH * whole)
            if whole_is_explained and unexplained.max() <= ONE_ROW * limit:
                continue
            rows = unexplained if unexplained.any() else rows
        said = f"{experiment}: relative error {error:.2g}, where {dtype} explains {limit:.2g}"
        found = first_change(name, said, actual, expected, [index])
        assert found is not None
        return replace(found, token=int((rows >= min(limit, float(rows.max()))).byte().argmax()))
    return None


def _limit(
    subject: Subject,
    function: Callable[[Request], Request],
    outputs: Batch,
    dtype: torch.dtype,
    id_steps: int,
) -> float:
    """The allowance: one step, plus a few times the effect of moving the input by one step."""
    if not (subject.floats and dtype.is_floating_point):
        return allowance(dtype, id_steps)
    moves = [
        relative_error(function(nudged(request, dtype, seed)), output)
        for seed, (request, output) in enumerate(zip(subject.requests, outputs, strict=True))
    ]
    sensitivity = median([move for move in moves if math.isfinite(move)] or [0.0])
    return allowance(dtype, 1) + WHOLE_GROWTH * sensitivity


def _jitter_effect(
    function: Callable[[Request], Request], request: Request, output: Request, dtype: torch.dtype
) -> tuple[float, Float64[Tensor, " tokens"]]:
    """The largest effect of moving every layer's result by one step: in all, and on each token.

    A trained model has tokens at which it magnifies rounding a hundred times more than usual.
    """
    whole, by_token = 0.0, torch.zeros(len(output), dtype=torch.float64)
    for seed in range(JITTERS):
        with suppress(Exception):  # then nothing is excused
            with Jitter(dtype, seed):
                moved = function(request)
            if math.isfinite(effect := compare(moved, output).rel_l2):
                whole, by_token = max(whole, effect), by_token.maximum(row_errors(moved, output))
    return whole, by_token
