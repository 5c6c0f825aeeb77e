"""Experiments that change the arithmetic, and so must allow for rounding."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from helpers.numerics.comparison import as_tensor
from helpers.numerics.finding import Finding, first_change
from helpers.numerics.subject import Batch, CannotRun, Request, Subject
from helpers.numerics.tolerance import allowance, nudged, relative_error, row_errors

# Token ids cannot be nudged, so they get fixed allowances, in steps of the dtype.
ID_STEPS_BATCHED = 5
ID_STEPS_ORACLE = 12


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
    limit = _limit(subject, lambda r: subject.attempt([r])[0], alone, dtype, ID_STEPS_BATCHED)
    return _beyond("layout", experiment, subject.baseline, alone, limit, dtype) or differs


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
    limit = _limit(subject, ask, right, dtype, ID_STEPS_ORACLE)
    return _beyond("inaccurate", "compared with the oracle", outputs, right, limit, dtype)


def _limit(
    subject: Subject,
    function: Callable[[Request], Request],
    outputs: Batch,
    dtype: torch.dtype,
    id_steps: int,
) -> float:
    """The allowance: one step, plus three times the effect of moving the input by one step."""
    if not (subject.floats and dtype.is_floating_point):
        return allowance(dtype, id_steps)
    moves = [
        relative_error(function(nudged(request, dtype, seed)), output)
        for seed, (request, output) in enumerate(zip(subject.requests, outputs, strict=True))
    ]
    sensitivity = median([move for move in moves if math.isfinite(move)] or [0.0])
    return allowance(dtype, 1) + 3 * sensitivity


def _beyond(
    name: str, experiment: str, actual: Batch, expected: Batch, limit: float, dtype: torch.dtype
) -> Finding | None:
    """A finding at the first token of the first output whose error exceeds the limit."""
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        if a.shape != e.shape:
            return first_change(name, experiment, actual, expected, [index])
        if (error := relative_error(a, e)) > limit:
            said = f"{experiment}: relative error {error:.2g}, where {dtype} explains {limit:.2g}"
            found = first_change(name, said, actual, expected, [index])
            assert found is not None
            rows = row_errors(a, e)
            return replace(
                found, token=int((rows >= min(limit, float(rows.max()))).byte().argmax())
            )
    return None
