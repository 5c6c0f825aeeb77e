"""Compare implementations: check that they agree, and only then time them."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from helpers.numerics.comparison import compare
from helpers.numerics.nested import tensors_in
from helpers.numerics.tolerance import allowance
from helpers.performance import memory
from helpers.performance.benchmark_results import Benchmark, Point
from helpers.performance.timing import seconds, time_calls

Call = Callable[[], Any]
STEPS = 4  # the default tolerance, in steps of the coarser dtype


class Skip(Exception):
    """Raise this from a contender to leave a size out. The message says why."""


def benchmark(
    contenders: Mapping[str, Callable[[Any], Call]],
    sizes: Iterable[Any],
    *,
    reference: str | None = None,
    tolerance: float | None = None,
    unchecked: Collection[str] = (),
    repeats: int = 5,
    trace: str | os.PathLike[str] | None = None,
) -> Benchmark:
    """Check, time and weigh each contender at each size.

    Args:
        contenders: `contender(size)` does any set-up, untimed, and returns the call to time. That
            returns tensors, in any nesting of tuples, lists and mappings.
        reference: The contender that the others must agree with. The default is the first.
        tolerance: The largest relative error allowed in any returned tensor.
        unchecked: Contenders that compute something else on purpose, such as a lower bound.
        trace: A folder for one profiler trace of each point.
    """
    sizes, names = list(sizes), list(contenders)
    if not sizes or not names or repeats < 1:
        raise ValueError("a benchmark needs at least one contender, one size and one repeat")
    reference = reference or names[0]
    if unknown := {reference, *unchecked} - set(names):
        raise ValueError(f"{sorted(unknown)} is not among the contenders {names}")
    points: dict[tuple[str, Any], Point] = {}
    for size in sizes:
        run = _Round(reference, tolerance, unchecked)
        for name in sorted(names, key=lambda name: name != reference):
            run.guarded(name, partial(run.admit, name, partial(contenders[name], size)))
        run.time(repeats)
        for name in run.calls if trace is not None else ():
            _write_trace(run.calls[name], Path(trace or "."), f"{name}-{size}")
        points |= {(name, size): run.points[name] for name in names}
        del run
        memory.release()
    return Benchmark(points, reference)


class _Round:
    """All the contenders at one size."""

    def __init__(self, reference: str, tolerance: float | None, unchecked: Collection[str]) -> None:
        self.reference, self.tolerance, self.unchecked = reference, tolerance, unchecked
        self.expected: dict[str, Tensor] = {}
        self.points: dict[str, Point] = {}
        self.calls: dict[str, Call] = {}

    def guarded(self, name: str, work: Call) -> None:
        """A skip or a lack of memory ends that contender's round. Other errors are the caller's."""
        try:
            work()
            return
        except Skip as reason:
            self.points[name] = Point("skipped", str(reason))
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            self.points[name] = Point("out of memory")
        self.calls.pop(name, None)
        memory.release()

    def admit(self, name: str, set_up: Callable[[], Call]) -> None:
        """Run a contender once for its result, and again for its memory."""
        call, results = set_up(), []
        before = memory.allocated()
        first_call = seconds(lambda: results.append(call()))
        error, fault = self._check(name, dict(tensors_in(results.pop())))
        if fault:
            self.points[name] = Point("wrong", fault, error)
            return
        peak = memory.peak_of(call)
        after = memory.allocated()
        retained = None if before is None or after is None else max(0, after - before)
        self.points[name] = Point("ok", "", error, None, first_call, peak, retained)
        self.calls[name] = call

    def time(self, repeats: int) -> None:
        def attempt(name: str) -> None:
            if name in self.calls:
                self.guarded(name, self.calls[name])

        turns = {name: partial(attempt, name) for name in self.calls}
        for name, timing in time_calls(turns, repeats=repeats, warm=True).items():
            if name in self.calls:
                self.points[name] = replace(self.points[name], time=timing)

    def _check(self, name: str, actual: dict[str, Tensor]) -> tuple[float | None, str]:
        """The largest error against the reference, and what is wrong if anything is."""
        if name == self.reference:
            if not actual:
                raise ValueError(f"{name} returns no tensor, so nothing can be checked against it")
            self.expected = {path: t.detach().to("cpu", copy=True) for path, t in actual.items()}
            return None, ""
        if name in self.unchecked:
            return None, ""
        if not self.expected:
            raise Skip(f"{self.reference} did not run, so there is nothing to check against")
        shapes = [{p: list(t.shape) for p, t in one.items()} for one in (actual, self.expected)]
        if shapes[0] != shapes[1]:
            return None, f"it returns shapes {shapes[0]}, not {shapes[1]}"
        worst = 0.0
        for path, expected in self.expected.items():
            error = compare(actual[path], expected).rel_l2
            usual = max(allowance(t.dtype, STEPS) for t in (actual[path], expected))
            limit = usual if self.tolerance is None else self.tolerance
            if error > limit:
                return error, f"result{path} has relative error {error:.2g}, past {limit:.2g}"
            worst = max(worst, error)
        return worst, ""


def _write_trace(call: Call, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with torch.profiler.profile(acc_events=True) as profiler:
        seconds(call)
    profiler.export_chrome_trace(str(folder / (re.sub(r"[^\w-]", "_", name) + ".json")))
