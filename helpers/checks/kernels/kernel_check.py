"""Check a kernel against a reference, in one line."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from helpers.checks.kernels.case import Case, case_of
from helpers.checks.kernels.graph_replay import try_graph
from helpers.checks.kernels.kernel_report import FINDINGS, KernelFinding, KernelReport
from helpers.checks.kernels.layout_calls import try_layouts
from helpers.checks.kernels.memory_layouts import LAYOUTS
from helpers.checks.kernels.one_call import GRADIENT, said
from helpers.checks.kernels.plain_calls import try_as_given
from helpers.checks.kernels.saved_tensors import try_saved_tensors
from helpers.checks.kernels.subject import Crashed, Log, Subject
from helpers.numerics.report import counted, some_of

MOST_CASES = 1000
REPEATS = {"cpu": 8, "gpu": 32}


def check_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    cases: Iterable[Sequence[Any]],
    *,
    dtype: torch.dtype | None = None,
    layouts: Collection[str] = tuple(LAYOUTS),
    repeats: int | None = None,
) -> KernelReport:
    """Hold a kernel to its reference, in the experiments that find kernel faults.

    Both functions get copies of a case's tensors, so yours do not change. The tolerance is
    measured, from the reference in float64 and in the case's own dtypes.

    Args:
        kernel: Returns a tensor or a nest of them, or writes to its arguments. Hand it over before
            anything has called it at these shapes, or its first call cannot be judged.
        reference: The same function, in plain PyTorch.
        cases: Tuples of arguments. A tensor with `requires_grad` has its gradient checked.
        dtype: The precision computed in, if that is coarser than the inputs', as with TF32.
        layouts: Which of "sliced", "transposed", "broadcast" and "misaligned" to try.
        repeats: How many calls follow the first. The default is 8, and 32 on a GPU.

    Raises:
        ValueError: Nothing could be compared, the reference fails on a case, or the two functions
            return different parts.
    """
    if not (callable(kernel) and callable(reference)):
        raise TypeError("the kernel and the reference must be functions")
    kinds = [layouts] if isinstance(layouts, str) else list(layouts)
    if unknown := [kind for kind in kinds if kind not in LAYOUTS]:
        raise ValueError(f"no layout is called {unknown[0]!r}; choose from {list(LAYOUTS)}")
    if repeats is not None and repeats < 2:
        raise ValueError(f"repeats must be at least 2, not {repeats}")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch dtype, not {dtype!r}")
    checked = _cases(cases, [reference, kernel])
    tally = _Tally(Log())
    with torch.inference_mode(False), torch.enable_grad():
        try:
            for case in checked:
                subject = Subject(kernel, reference, case, dtype, tally.log)
                try_as_given(subject, repeats or REPEATS["gpu" if case.on_gpu else "cpu"])
                tally.add(subject)
                try_saved_tensors(subject)
                try_graph(subject)
                try_layouts(subject, kinds)
        except Crashed:
            tally.notes.append("the GPU faulted, so the remaining experiments did not run")
    return tally.report(checked)


def _cases(cases: Iterable[Sequence[Any]], functions: list[Callable[..., Any]]) -> list[Case]:
    given = islice(cases, MOST_CASES + 1)
    checked = [case_of(number, arguments, functions) for number, arguments in enumerate(given)]
    if not checked:
        raise ValueError("there are no cases, so nothing could be compared")
    if len(checked) > MOST_CASES:
        raise ValueError(
            f"there are more than {MOST_CASES:,} cases, and each takes dozens of calls"
        )
    return checked


class _Tally:
    """What was compared over all the cases, and the report that follows from it."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.tolerances: dict[str, float] = {}
        self.notes: list[str] = []

    def add(self, subject: Subject) -> None:
        expected, number = subject.expected, subject.case.number
        judged = expected.judged(subject.plain)
        for part, limit in judged.items():
            self.tolerances[part] = max(limit, self.tolerances.get(part, 0.0))
        for part in expected.truth.keys() & subject.plain.parts.keys() - judged.keys():
            if expected.truth[part].numel():
                why = "the reference gives NaN, or rounding explains almost any value"
                subject.skip(f"{part} in case {number}", why)
        if expected.holds_weights or subject.plain.holds_weights:
            subject.skip("the gradients of its own weights", "pass them as arguments to check them")
        for name, dtype in expected.dtypes.items():
            if (own := subject.plain.parts.get(name)) is not None and own.dtype != dtype:
                self.notes.append(f"{name} is {own.dtype}, where the reference's is {dtype}")
        if not expected.in_float64:
            self.notes.append("the reference does not run in float64, so no tolerance was measured")

    def report(self, cases: list[Case]) -> KernelReport:
        evidence = {name: found for name in FINDINGS if (found := self._smallest(name))}
        if len(self.log.errors) == len(cases):
            error = self.log.errors[0]
            raise ValueError(f"the kernel fails on every case; {said(error)}") from error
        forward = [part for part in self.tolerances if not part.startswith(GRADIENT)]
        if not forward and evidence.keys() <= {"rounding"}:
            raise ValueError(
                "nothing could be compared: the reference returns and changes no tensor, or only "
                "NaN, or values that rounding could make anything"
            )
        unseen = {n: why for n, why in self._not_looked_for(cases).items() if n not in evidence}
        notes = [*dict.fromkeys(self.notes), *self._interpreter_notes(cases, bool(evidence))]
        limits = some_of(f"{part} to {limit:.2g}" for part, limit in self.tolerances.items())
        covered = (
            f"{counted(len(cases), 'case')} and {counted(self.log.layouts, 'other layout')}, "
            f"in {counted(self.log.calls, 'call')}; {limits or 'no value'}"
        )
        reasons = unseen | self.log.reasons
        return KernelReport(evidence, reasons, covered, tuple(notes), self.tolerances)

    def _smallest(self, name: str) -> KernelFinding | None:
        if not (found := [finding for finding in self.log.findings if finding.name == name]):
            return None
        best = min(found, key=lambda finding: finding._case.size)
        also = dict.fromkeys(one.experiment for one in found if one.experiment != best.experiment)
        return replace(best, cases=tuple(dict.fromkeys(one.case for one in found)), also=(*also,))

    def _not_looked_for(self, cases: list[Case]) -> dict[str, str]:
        gpu, unsteady = any(case.on_gpu for case in cases), "the other findings would hide it"
        hidden = any(
            one.name in ("nondeterministic", "error", "crash") for one in self.log.findings
        )
        why = {
            "layout": unsteady if hidden else "no other layout ran",
            "uninitialised": unsteady if hidden else "it allocates nothing that can be seen",
            "reads-out-of-bounds": unsteady,
            "first-call": unsteady,
            "stale-state": unsteady,
            "graph-replay": unsteady if gpu else "it needs a GPU",
            "race": "stores can be watched only under Triton's interpreter",
        }
        if not any(part.startswith(GRADIENT) for part in self.tolerances):
            trained = any(case.trained for case in cases)
            none = "no gradient could be compared" if trained else "no input requires a gradient"
            why |= dict.fromkeys(["gradient", "overwrites-gradient"], none)
        return {name: reason for name, reason in why.items() if name not in self.log.looked_for}

    def _interpreter_notes(self, cases: list[Case], found: bool) -> list[str]:
        dtypes = {values.dtype for case in cases for values in case.inputs.values()}
        if found and "race" in self.log.looked_for and torch.bfloat16 in dtypes:
            return ["Triton's interpreter computes wrongly in bfloat16; try float16, or a GPU"]
        return []
