"""Run a check in a worker process first, to learn which of its calls crash.

A bad access on a GPU ruins the process's CUDA context for good. So the caller's process leaves out
the calls that killed a worker. It makes the others again and judges them itself, because a worker
imports each module afresh, and knows nothing of the caller's patches.
"""

import os
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from helpers.checks.kernels.kernel_pickle import save
from helpers.checks.kernels.one_call import said
from helpers.checks.kernels.torch_settings import TorchSettings
from helpers.runtime.process import run_captured

WORKER = "helpers.checks.kernels.kernel_worker"
IN_WORKER = "CASEBOOK_KERNEL_WORKER"  # an environment variable
JOB, RESULT = "job.pt", "rehearsal.pickle"


class Step(NamedTuple):
    """The calls of the kernel that one experiment makes on one case."""

    case: int
    experiment: str


@dataclass
class Rehearsal:
    """What the workers saw.

    Attributes:
        crashes: How each step that killed a worker did so.
        survived: The steps that a worker came through.
        problem: Why some steps may be in neither.
        fatal: How a worker died outside the kernel's calls, if one did.
    """

    crashes: dict[Step, str] = field(default_factory=dict)
    survived: set[Step] = field(default_factory=set)
    problem: str = "the kernel behaves otherwise in a worker process"
    fatal: str | None = None


def rehearse(job: Any, timeout: float) -> Rehearsal:
    """Return what workers saw of a `Job`. One that makes no progress for `timeout` is killed."""
    if IN_WORKER in os.environ:  # or each worker would start another
        raise RuntimeError("importing the kernel's module calls check_kernel")
    with TemporaryDirectory(prefix="check_kernel-") as folder:
        try:
            save((TorchSettings.current(), job), Path(folder, JOB))
        except Exception as error:  # pickling runs the code of whatever the kernel refers to
            return Rehearsal(problem=f"it cannot be sent to a worker process ({said(error)})")
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        variables = os.environ | {"PYTHONPATH": path, IN_WORKER: "1"}
        ended = run_captured([sys.executable, "-P", "-m", WORKER, folder, str(timeout)], variables)
        if ended.status:
            last_line = ended.stderr.strip().rpartition("\n")[2]
            return Rehearsal(problem=f"the worker process failed ({ended}: {last_line})")
        rehearsal: Rehearsal = pickle.loads(Path(folder, RESULT).read_bytes())
    if rehearsal.fatal:
        raise ValueError(rehearsal.fatal)
    return rehearsal
