"""Decide, by controlled experiment, why a batched function gives the outputs that it does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from helpers.numerics.diagnosis import arithmetic, arrangements, crashes, neighbours, repeated_calls
from helpers.numerics.diagnosis.batched_function import Subject, widened
from helpers.numerics.diagnosis.failed_calls import CallFailed, CannotRun
from helpers.numerics.diagnosis.finding import MEANINGS, DiagnosisFinding
from helpers.numerics.diagnosis.routing import Routing
from helpers.numerics.diagnosis.user_state import protected
from helpers.numerics.diagnosis.verdict import Diagnosis
from helpers.numerics.nonfinite import first_nonfinite
from helpers.numerics.tensors import coarsest, first_bad_row, is_fp8, require_float_dtype
from helpers.numerics.working_dtype import working_dtype
from helpers.runtime.text import counted

Oracle = Callable[[Any], Any]
FIRST = ("non-finite", "nondeterministic", "stale-state")  # each can leave the rest meaningless


def diagnose(
    run: Callable[[list[Any]], Any],
    requests: Sequence[Any],
    *,
    oracle: Callable[[Any], Any] | None = None,
    causal: bool = True,
    dtype: torch.dtype | None = None,
) -> Diagnosis:
    """Find out whether `run` keeps requests apart, forgets earlier calls and is accurate.

    Args:
        run: Takes a list of requests and returns one output for each, tokens first. It is called
            a few dozen times without gradients, and last of all with NaN if it takes floats.
            To refuse a batch on purpose, it raises ValueError or NotImplementedError.
        requests: Float features or token ids, with tokens on the first axis.
        oracle: Maps one request to its right output.
        causal: Whether an output must be independent of later tokens.
        dtype: The precision that `run` computes in. The default is that of its output, or the
            half precision that a wider output turns out to come from.
    """
    require_float_dtype(dtype)
    with torch.no_grad():
        subject = Subject(run, requests)
        if not any(output.numel() for output in subject.baseline):
            raise ValueError("run returned only empty outputs, so there is nothing to compare")
        with protected(run, from_nan=subject.floats):
            return _experiments(subject, oracle, causal, dtype)


def _experiments(
    subject: Subject, oracle: Oracle | None, causal: bool, dtype: torch.dtype | None
) -> Diagnosis:
    log = _Log(subject)
    unstable = repeated_calls.repeatability(subject)
    log.add(_non_finite(subject))
    if unstable:
        return log.only(unstable)
    if not any(widened(output).isfinite().any() for output in subject.baseline):
        log.skip(list(MEANINGS), "no output is finite")
        return log.result()
    working = dtype or _precision(subject)
    _change_values(log, causal, working)
    _change_arithmetic(log, oracle, working, dtype or _expected_precision(subject, working))
    if log.evidence.keys() <= {"rounding"}:
        crashes.try_other_lengths(subject)
        crashes.try_past_failures(subject)
        if stale := repeated_calls.last_repeat(subject, "all the other experiments"):
            return log.only(stale)
    with log.looking_for("nan-spread"):
        log.add(neighbours.nan_spread(subject))
    if subject.floats and (lingering := repeated_calls.lingering_nan(subject)):
        return log.only(lingering)
    log.add(crashes.first_crash(subject))
    return log.result()


class _Log:
    """What has been found, and what has been skipped, so far."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.evidence: dict[str, DiagnosisFinding] = {}
        self.reasons: dict[str, str] = {}

    def add(self, finding: DiagnosisFinding | None) -> None:
        if finding:
            self.evidence.setdefault(finding.name, finding)

    def skip(self, names: Sequence[str], reason: str) -> None:
        self.reasons.update(dict.fromkeys(names, reason))

    @contextmanager
    def looking_for(self, *names: str) -> Iterator[None]:
        try:
            yield
        except CannotRun as reason:
            self.skip(names, str(reason))
            if isinstance(reason, CallFailed):
                self.subject.failures.append(reason)

    def only(self, finding: DiagnosisFinding) -> Diagnosis:
        """A finding that makes the later experiments meaningless."""
        self.evidence = {name: one for name, one in self.evidence.items() if name in FIRST}
        self.add(finding)
        rest = [name for name in MEANINGS if name not in FIRST]
        self.skip(rest, "they need a call that can be repeated")
        return self.result()

    def result(self) -> Diagnosis:
        subject, unsure = self.subject, self.subject.unsure | self.reasons
        for failure in subject.failures:
            subject.partly.setdefault("crash", f"in part, as one call was not served: {failure}")
        reasons = {
            name: why
            for name, why in (subject.partly | unsure).items()
            if name not in self.evidence
        }
        names = [name for name in MEANINGS if name in self.evidence or name not in unsure]
        sought = ", ".join(f"{n} (in part)" if n in reasons else n for n in names) or "nothing"
        values = counted(sum(output.numel() for output in subject.baseline), "value")
        covered = f"{sought}; in {values} of {counted(len(subject.requests), 'request')}"
        if subject.loosest:
            covered += f"; an error under {subject.loosest:.2g} may pass as rounding"
        notes = tuple(dict.fromkeys(subject.notes))
        return Diagnosis(self.evidence, reasons, covered, notes)


def _non_finite(subject: Subject) -> DiagnosisFinding | None:
    for index, output in enumerate(subject.baseline):
        if (row := first_bad_row(output)) is not None:
            experiment = "made the call as given"
            if any(not widened(request).isfinite().all() for request in subject.requests):
                experiment += "; the requests are not finite either"
            else:
                with suppress(Exception):
                    if origin := first_nonfinite(_AsModule(subject)):
                        experiment += f"; the first {origin.kind} came from {origin.operation}"
            return DiagnosisFinding("non-finite", experiment, index, row, None)
    return None


class _AsModule(torch.nn.Module):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.forward = lambda: subject.attempt(subject.requests)


def _precision(subject: Subject) -> torch.dtype:
    dtype, note = working_dtype(subject.baseline, lambda: subject.attempt(subject.requests))
    subject.notes += [note] if note else []
    return dtype


def _expected_precision(subject: Subject, working: torch.dtype) -> torch.dtype:
    """From float32 requests to float32 outputs, half precision on the way is a loss of accuracy."""
    dtypes = [values.dtype for values in (*subject.requests, *subject.baseline)]
    return coarsest(dtypes) if subject.floats and not any(map(is_fp8, dtypes)) else working


def _change_values(log: _Log, causal: bool, dtype: torch.dtype) -> None:
    """The experiments that keep every shape."""
    subject, routing = log.subject, Routing(log.subject, dtype)
    with log.looking_for("leak"):
        log.add(neighbours.leak(subject, routing))
    with log.looking_for("future-leak"):
        if not causal:
            raise CannotRun("causal=False")
        log.add(neighbours.future_leak(subject, "leak" in log.evidence, routing))
    subject.unsure |= routing.undecided
    if not routing.responds:
        deaf = "no output changed with any request's values; does run use its argument?"
        subject.unsure |= dict.fromkeys(["leak", "future-leak"], deaf)
    if "leak" not in log.evidence:
        log.add(routing.rounding)


def _change_arithmetic(
    log: _Log, oracle: Oracle | None, dtype: torch.dtype, accuracy: torch.dtype
) -> None:
    """The experiments that need a tolerance."""
    subject, found = log.subject, log.evidence
    if "leak" in found:
        log.skip(["rounding", "layout", "inaccurate"], "the leak would show")
        return
    outputs = subject.baseline
    with log.looking_for("rounding", "layout"):
        alone = arithmetic.run_alone(subject)
        log.add(arithmetic.batching(subject, alone, dtype))
        if "layout" in found:
            outputs = alone  # or the same fault would be found again below
    with log.looking_for("inaccurate"):
        if oracle is None:
            raise CannotRun("no oracle was given")
        log.add(arithmetic.against_oracle(subject, outputs, oracle, accuracy))
    if "layout" not in found and len(subject.requests) > 1:
        log.add(arrangements.rearranged(subject, dtype))
    if found.keys() <= {"rounding"}:
        with subject.trying(arrangements.LONGER, "non-finite", "layout", "inaccurate"):
            _lengthen(log, oracle, dtype, accuracy)


def _lengthen(log: _Log, oracle: Oracle | None, dtype: torch.dtype, accuracy: torch.dtype) -> None:
    longer = arrangements.Longer(log.subject)
    found = longer.non_finite()
    if not found and "layout" not in log.reasons:
        found = longer.batching(dtype)
    if not found and oracle is not None:
        with log.subject.trying(arrangements.LONGER, "inaccurate"):
            found = longer.against_oracle(oracle, accuracy)
    elif not found and "future-leak" not in log.reasons:
        with log.subject.trying(arrangements.LONGER, "layout"):
            found = longer.first_halves(dtype)
    log.add(found)
