"""Run every experiment of a check on its cases, in the caller's process or in a worker."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import torch

from helpers.checks.kernels.autotuners import private_tuning_caches
from helpers.checks.kernels.case import Case
from helpers.checks.kernels.coverage_gaps import note_coverage
from helpers.checks.kernels.graph_replay import try_graph
from helpers.checks.kernels.layout_calls import try_layouts
from helpers.checks.kernels.one_call import Function
from helpers.checks.kernels.plain_calls import try_as_given
from helpers.checks.kernels.saved_tensors import try_saved_tensors
from helpers.checks.kernels.subject import Crashed, Log, Subject
from helpers.runtime.interpreter import refusing_bfloat16

REPEATS = {"cpu": 8, "gpu": 32}


@dataclass(frozen=True)
class Job:
    """The arguments of `check_kernel`."""

    kernel: Function
    reference: Function
    cases: list[Case]
    dtype: torch.dtype | None
    layouts: list[str]
    repeats: int | None


def run_cases(job: Job, cases: Iterable[Case], log: Log) -> None:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        refusing_bfloat16(),
        private_tuning_caches() as tuning,
    ):
        for case in cases:
            subject = Subject(job.kernel, job.reference, case, job.dtype, log)
            try_as_given(subject, job.repeats or REPEATS["gpu" if case.on_gpu else "cpu"], tuning)
            note_coverage(subject)
            for experiment in (try_saved_tensors, try_graph):
                with suppress(Crashed):
                    experiment(subject)
            try_layouts(subject, job.layouts)
