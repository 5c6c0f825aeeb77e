"""Decide, by controlled experiment, why a batched function gives the outputs that it does."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch

from helpers.numerics.diagnosis import arithmetic, neighbours, repeated_calls
from helpers.numerics.diagnosis.batched_function import CannotRun, Subject
from helpers.numerics.diagnosis.finding import MEANINGS, Finding
from helpers.numerics.report import Report


@dataclass(frozen=True, repr=False)
class Diagnosis(Report):
    """The result of `diagnose`.

    Attributes:
        evidence: A `Finding` for each name in `findings`.
        reasons: Why each experiment in `skipped` could not run.
    """

    evidence: Mapping[str, Finding]
    reasons: Mapping[str, str]

    @property
    def findings(self) -> frozenset[str]:
        """The names of what was found."""
        return frozenset(self.evidence)

    @property
    def skipped(self) -> frozenset[str]:
        """The names of what could not be looked for."""
        return frozenset(self.reasons)

    @property
    def ok(self) -> bool:
        """Nothing was found but `rounding`."""
        return self.findings <= {"rounding"}

    def assert_ok(self, *, require: Collection[str] = ()) -> None:
        """Raise an AssertionError, whose message is the whole report, unless `ok`.

        Args:
            require: Findings that must have been looked for. Without this, a test can pass
                because its experiment was skipped.
        """
        __tracebackhide__ = True  # pytest then points at the caller's line
        required = {require} if isinstance(require, str) else set(require)
        if unknown := sorted(required - MEANINGS.keys()):
            raise ValueError(f"no finding is called {unknown[0]!r}; choose from {list(MEANINGS)}")
        if not self.ok:
            raise AssertionError(str(self))
        if missed := sorted(required & self.skipped):
            raise AssertionError(f"could not look for {', '.join(missed)}\n{self}")

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"{'ok' if self.ok else 'NOT OK'}: {', '.join(self.evidence) or 'no findings'}"]
        lines += map(str, self.evidence.values())
        for reason in dict.fromkeys(self.reasons.values()):
            names = [name for name in self.reasons if self.reasons[name] == reason]
            lines.append(f"skipped {', '.join(names)}: {reason}")
        return "\n".join(lines)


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
        requests: Float features or token ids, with tokens on the first axis.
        oracle: Maps one request to its right output.
        causal: Whether an output must be independent of later tokens.
        dtype: The precision that `run` computes in. The default is that of its output.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a floating-point torch dtype, not {dtype!r}")
    with torch.no_grad():
        subject = Subject(run, requests)
        if unstable := repeated_calls.repeatability(subject):
            return _alone(unstable)
        log = _Log()
        with log.looking_for("leak"):
            log.add(neighbours.leak(subject))
        with log.looking_for("future-leak"):
            if not causal:
                raise CannotRun("causal=False")
            log.add(neighbours.future_leak(subject, alone="leak" in log.evidence))
        _measure(log, subject, oracle, dtype or subject.baseline[0].dtype)
        with log.looking_for("nan-spread"):
            log.add(neighbours.nan_spread(subject))
        if subject.floats and (lingering := repeated_calls.lingering_nan(subject)):
            return _alone(lingering)
    return Diagnosis(MappingProxyType(log.evidence), MappingProxyType(log.reasons))


class _Log:
    """What has been found, and what has been skipped, so far."""

    def __init__(self) -> None:
        self.evidence: dict[str, Finding] = {}
        self.reasons: dict[str, str] = {}

    def add(self, finding: Finding | None) -> None:
        if finding:
            self.evidence[finding.name] = finding

    @contextmanager
    def looking_for(self, *names: str) -> Iterator[None]:
        try:
            yield
        except CannotRun as reason:
            self.reasons.update(dict.fromkeys(names, str(reason)))


def _measure(
    log: _Log, subject: Subject, oracle: Callable[[Any], Any] | None, dtype: torch.dtype
) -> None:
    """The experiments that need a tolerance."""
    if "leak" in log.evidence:
        log.reasons |= dict.fromkeys(["rounding", "layout", "inaccurate"], "the leak would show")
        return
    outputs = subject.baseline
    with log.looking_for("rounding", "layout"):
        alone = arithmetic.run_alone(subject)
        log.add(arithmetic.batching(subject, alone, dtype))
        if "layout" in log.evidence:
            outputs = alone  # or the same fault would be found again below
    with log.looking_for("inaccurate"):
        if oracle is None:
            raise CannotRun("no oracle was given")
        log.add(arithmetic.against_oracle(subject, outputs, oracle, dtype))


def _alone(finding: Finding) -> Diagnosis:
    """A finding that makes every other experiment meaningless."""
    rest = [name for name in MEANINGS if name not in ("nondeterministic", "stale-state")]
    reasons = dict.fromkeys(rest, "they need a call that can be repeated")
    return Diagnosis(MappingProxyType({finding.name: finding}), MappingProxyType(reasons))
