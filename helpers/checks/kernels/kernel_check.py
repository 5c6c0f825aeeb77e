"""Check a kernel against a reference, in one line."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from helpers.checks.kernels.case import Case, case_of
from helpers.checks.kernels.kernel_job import Job, run_cases
from helpers.checks.kernels.kernel_report import FINDINGS, KernelFinding, KernelReport
from helpers.checks.kernels.memory_layouts import LAYOUTS
from helpers.checks.kernels.one_call import GRADIENT, said
from helpers.checks.kernels.rehearsal import rehearse
from helpers.checks.kernels.subject import GpuLost, Log
from helpers.runtime.text import counted, some_of

MOST_CASES = 1000
LONGEST_TIMEOUT = 1e6  # seconds; a pipe cannot be polled for much longer


def check_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    cases: Iterable[Sequence[Any]],
    *,
    dtype: torch.dtype | None = None,
    layouts: Collection[str] = tuple(LAYOUTS),
    repeats: int | None = None,
    isolate: bool | None = None,
    timeout: float = 600.0,
) -> KernelReport:
    """Compare a kernel with its reference, in the experiments that find kernel bugs.

    Both functions get copies of a case's tensors, so yours do not change. The tolerance is
    measured, from the reference in float64 and in the case's own dtypes.

    Args:
        kernel: Returns a tensor or a nest of them, or writes to its arguments.
        reference: The same function, in plain PyTorch.
        cases: Tuples of arguments. A tensor with `requires_grad` has its gradient checked.
        dtype: The precision computed in, if that is coarser than the inputs', as with TF32.
        layouts: Which of "sliced", "transposed", "broadcast" and "misaligned" to try.
        repeats: How many calls follow the first. The default is 8, and 32 on a GPU.
        isolate: Whether to try every call in a worker process first, and leave out here those that
            crash it. By default that is done if a case is on a GPU.
        timeout: The seconds after which a call in the worker counts as hung.

    Raises:
        ValueError: Nothing could be compared, the reference fails on a case, the two functions
            return different parts, or the kernel uses bfloat16 under Triton's interpreter.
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
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
    job = Job(kernel, reference, _cases(cases, [reference, kernel]), dtype, kinds, repeats)
    log = Log()
    if any(case.on_gpu for case in job.cases) if isolate is None else isolate:
        log.rehearsal = rehearse(job, min(timeout, LONGEST_TIMEOUT))
        log.crashes = log.rehearsal.crashes
    try:
        run_cases(job, job.cases, log)
    except GpuLost as lost:
        if not any(finding.name == "crash" for finding in log.findings):
            raise ValueError(f"the GPU crashed outside the kernel's calls; {lost}") from lost
        log.hidden = True
        log.notes.append("the GPU crashed in this process, so the other experiments did not run")
    return _report(log, job.cases)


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


def _report(log: Log, cases: list[Case]) -> KernelReport:
    evidence = {name: found for name in FINDINGS if (found := _smallest(log, name))}
    if len(log.errors) == len(cases):
        error = log.errors[0]
        raise ValueError(f"the kernel fails on every case; {said(error)}") from error
    forward = [part for part in log.tolerances if not part.startswith(GRADIENT)]
    if not forward and evidence.keys() <= {"rounding"}:
        raise ValueError(
            "nothing could be compared: the reference returns and changes no tensor, or only "
            "NaN, or values that rounding could make anything"
        )
    unseen = {
        name: why for name, why in _not_looked_for(log, cases).items() if name not in evidence
    }
    limits = some_of(f"{part} to {limit:.2g}" for part, limit in log.tolerances.items())
    covered = (
        f"{counted(len(cases), 'case')} and {counted(log.layouts, 'other layout')}, "
        f"in {counted(log.calls, 'call')}; {limits or 'no value'}"
    )
    return KernelReport(
        evidence,
        unseen | log.reasons,
        covered,
        tuple(dict.fromkeys(log.notes)),
        tolerances=log.tolerances,
        incomplete=frozenset(log.incomplete),
    )


def _smallest(log: Log, name: str) -> KernelFinding | None:
    if not (found := [finding for finding in log.findings if finding.name == name]):
        return None
    best = min(found, key=lambda finding: finding._case.size)
    also = dict.fromkeys(one.experiment for one in found if one.experiment != best.experiment)
    return replace(best, cases=tuple(dict.fromkeys(one.case for one in found)), also=(*also,))


def _not_looked_for(log: Log, cases: list[Case]) -> dict[str, str]:
    gpu, unsteady = any(case.on_gpu for case in cases), "the other findings would hide it"
    why = {
        "layout": unsteady if log.hidden else "no other layout ran",
        "uninitialised": unsteady if log.hidden else "it allocates nothing that can be seen",
        "reads-out-of-bounds": unsteady,
        "first-call": unsteady,
        "stale-state": unsteady,
        "graph-replay": unsteady if gpu else "it needs a GPU",
        "race": "stores can be watched only under Triton's interpreter",
    }
    if not any(part.startswith(GRADIENT) for part in log.tolerances):
        trained = any(case.trained for case in cases)
        none = "no gradient could be compared" if trained else "no input requires a gradient"
        why |= dict.fromkeys(["gradient", "overwrites-gradient"], none)
    return {name: reason for name, reason in why.items() if name not in log.looked_for}
