"""The process that `rehearse` starts: python -m helpers.checks.kernels.kernel_worker FOLDER SECONDS

It imports PyTorch once and never touches the GPU, so it can fork a new worker after each crash.
"""

import multiprocessing
import pickle
import resource
import signal
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch._dynamo  # each worker's first dispatch mode would spend seconds on this import

from helpers.checks.kernels.kernel_job import run_cases
from helpers.checks.kernels.one_call import said
from helpers.checks.kernels.rehearsal import JOB, RESULT, Rehearsal, Step
from helpers.checks.kernels.subject import GpuLost, Log, synchronize


@dataclass
class Progress:
    """Where a worker was when it last spoke, and how it died, if it did."""

    case: int | None = None
    step: Step | None = None
    death: str | None = None


def supervise(job_file: Path, timeout: float) -> Rehearsal:
    """Run workers until one has finished. Each resumes at the case in which the last one died."""
    rehearsal, first_case = Rehearsal(), 0
    while (last := _run_worker(job_file, first_case, rehearsal, timeout)).death:
        if last.case is None:
            rehearsal.problem = f"a worker process cannot load it ({last.death})"
            break
        if last.step is None:
            rehearsal.fatal = (
                f"the reference crashes on case {last.case}, or else the kernel has corrupted "
                f"memory; {last.death}"
            )
            break
        rehearsal.crashes[last.step], first_case = last.death, last.case
    return rehearsal


def _run_worker(job_file: Path, first_case: int, rehearsal: Rehearsal, timeout: float) -> Progress:
    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)
    worker = fork.Process(target=_work, args=(job_file, first_case, rehearsal.crashes, sender))
    worker.start()
    sender.close()
    progress = Progress()
    try:
        while receiver.poll(timeout):
            match receiver.recv():
                case "case", number:
                    progress.case = number
                case "step", step:
                    if progress.step:
                        rehearsal.survived.add(progress.step)
                    progress.step = step
                case "problem", problem:
                    rehearsal.problem = f"it fails in a worker process ({problem})"
                case "end", death:
                    progress.death = death
                    return progress
        progress.death = f"it did not return in {timeout:g} seconds; timeout= allows more"
    except EOFError:
        worker.join()
        progress.death = _describe_exit(worker.exitcode or 0)
    finally:
        worker.kill()
        worker.join()
    return progress


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"the process was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"the process exited with status {status}"


def _work(job_file: Path, first_case: int, crashes: dict[Step, str], pipe: Connection) -> None:
    try:
        settings, job = torch.load(job_file, weights_only=False)
        settings.apply()
    except Exception as error:  # loading imports the kernel's modules
        pipe.send(("end", said(error)))
        return
    try:
        for case in job.cases[first_case:]:
            pipe.send(("case", case.number))
            log = Log(crashes=crashes, announce=lambda step: pipe.send(("step", step)))
            try:
                run_cases(job, [case], log)
            except Exception as error:  # the caller's own run will raise it, if it is real
                log.errors.append(error)
            synchronize(case)
            if log.errors:
                pipe.send(("problem", said(log.errors[0])))
    except GpuLost as lost:
        pipe.send(("end", str(lost)))
    else:
        pipe.send(("end", None))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here
    folder, seconds = Path(sys.argv[1]), float(sys.argv[2])
    (folder / RESULT).write_bytes(pickle.dumps(supervise(folder / JOB, seconds)))
