"""Experiments that change the arithmetic, and so must allow for rounding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from helpers.numerics.diagnosis.batched_function import Batch, Subject, kept
from helpers.numerics.diagnosis.failed_calls import CannotRun
from helpers.numerics.diagnosis.finding import DiagnosisFinding, first_change
from helpers.numerics.judge import ID_STEPS, Judge, Reference
from helpers.numerics.tolerance import BLIND

Run = Callable[[Batch], Batch]


def run_alone(subject: Subject) -> Batch:
    if len(subject.requests) < 2:
        raise CannotRun("there is only one request")
    return subject.one_by_one(subject.requests)


def batching(subject: Subject, alone: Batch, dtype: torch.dtype) -> DiagnosisFinding | None:
    """Tell `rounding` from `layout` by how far batched results lie from those run alone."""
    experiment = "ran each request alone and in the batch"
    differs = first_change("rounding", experiment, subject.baseline, alone)
    if differs is None:
        return None
    references = each_by_itself(subject, subject.one_by_one, subject.requests, alone, dtype)
    again = partial(subject.attempt, subject.requests)
    found = beyond("layout", experiment, subject, subject.baseline, again, references, dtype)
    return found or differs


def against_oracle(
    subject: Subject, outputs: Batch, oracle: Callable[[Any], Any], dtype: torch.dtype
) -> DiagnosisFinding | None:
    """Look for `inaccurate`, in the batch's outputs or in those of the requests run alone.

    The allowance follows the oracle's sensitivity and not the subject's, since an unstable
    formula would otherwise excuse itself.
    """
    ask = asking(subject, oracle)
    right = ask(subject.requests)
    for index, (output, answer) in enumerate(zip(outputs, right, strict=True)):
        if output.shape != answer.shape:
            raise ValueError(
                f"for request {index}, run gives shape {tuple(output.shape)} "
                f"and the oracle gives {tuple(answer.shape)}"
            )
    references = each_by_itself(subject, ask, subject.requests, right, dtype)
    run = subject.attempt if outputs is subject.baseline else subject.one_by_one
    again = partial(run, subject.requests)
    experiment = "compared with the oracle"
    return beyond("inaccurate", experiment, subject, outputs, again, references, dtype)


def asking(subject: Subject, oracle: Callable[[Any], Any]) -> Run:
    return lambda batch: [kept(oracle(subject.as_given(request))) for request in batch]


def as_reference(
    subject: Subject, run: Run, batch: Batch, outputs: Batch, dtype: torch.dtype
) -> Reference:
    return Reference(outputs, lambda seed: run(subject.nudged(batch, dtype, seed)))


def each_by_itself(
    subject: Subject, run: Run, batch: Batch, outputs: Batch, dtype: torch.dtype
) -> list[Reference]:
    """A reference for each request, so that only those in doubt are run again."""
    pairs = zip(batch, outputs, strict=True)
    return [as_reference(subject, run, [request], [output], dtype) for request, output in pairs]


def beyond(
    name: str,
    experiment: str,
    subject: Subject,
    actual: Batch,
    again: Callable[[], Batch],
    references: list[Reference],
    dtype: torch.dtype,
) -> DiagnosisFinding | None:
    """A finding at the first token whose error is beyond rounding."""
    judge = Judge(actual, again, dtype, 1 if subject.floats else ID_STEPS[name])
    excess = judge.first_excess(references)
    subject.notes += [f"{experiment}: {note}" for note in judge.notes]
    subject.loosest = max(subject.loosest, judge.loosest)
    if excess is None:
        if judge.loosest >= BLIND:
            subject.unsure[name] = f"{dtype} explains a relative error of {judge.loosest:.2g} here"
        return None
    expected = [output for reference in references for output in reference.outputs]
    found = first_change(name, f"{experiment}: {excess.text}", actual, expected, [excess.part])
    return replace(found, token=excess.row) if found else None
