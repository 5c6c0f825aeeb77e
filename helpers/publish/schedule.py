"""Decide which cases need running, and run several at a time within the card's memory."""

import ast
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from helpers.publish.cells import code_cells, statements_of
from helpers.publish.fingerprint import cell_digest
from helpers.publish.jupyter_kernel import stopping_on_signals
from helpers.publish.parameters import defaults
from helpers.publish.project import Project, tags
from helpers.publish.run_folder import RunFolder
from helpers.publish.runs import Run
from helpers.publish.staleness.measured_code import names_of_claim
from helpers.publish.staleness.wording import claim_calls
from helpers.publish.turns import Turns
from helpers.runtime import machine
from helpers.runtime.errors import InputError


def reusable(project: Project, case: str, out: Path, parameters: Mapping[str, Any]) -> Run | None:
    """The run in `out`, if it passed with this code, these parameters and these packages."""
    try:
        run = Run.find(out, case)
    except InputError:
        return None
    if not run or not run.passed or run.staleness(project, case):
        return None
    if case in RunFolder(out).unfinished():
        return None
    if _names_a_file([*(defaults(case, project.notebook(case)) | dict(parameters)).values()]):
        return None  # what is in it may have changed
    here, there = machine.installation(), run.facts.environment
    same = all(here[key] == there.get(key) for key in ("python", "packages", "cards"))
    same &= run.facts.get("installed") == machine.installed_digest()
    same &= _exercises(run.notebook) == _exercises(project.notebook(case))
    same &= _mends(run.notebook) == _mends(project.notebook(case))  # `report` reads the run's own
    return run if same and run.had_parameters(project, parameters) else None


def run_all(
    project: Project, cases: Sequence[str], jobs: int, run: Callable[[str, Turns | None], Run]
) -> list[Run]:
    """Run each case, `jobs` at a time. After an interruption, no further case starts."""
    jobs, results = min(jobs, len(cases)), []
    if jobs <= 1:
        for case in cases:
            results.append(run(case, None))
            if results[-1].facts.status == "interrupted":
                break
        return results
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, machine.cores() // jobs)))
    room, turns, stopped = machine.free_gpu_gib(), Turns(), threading.Event()
    sizes = {case: min(room, _gpu_gib(project, case)) for case in cases}
    waiting, started = sorted(cases, key=lambda case: -sizes[case]), dict[str, Future[Run]]()
    with stopping_on_signals(stopped), ThreadPoolExecutor(jobs) as pool:
        while waiting and not stopped.is_set():
            running = [case for case, future in started.items() if not future.done()]
            taken = sum(sizes[case] for case in running)
            fitting = [case for case in waiting if taken + sizes[case] <= room]
            if fitting and len(running) < jobs:
                started[fitting[0]] = pool.submit(run, fitting[0], turns)
                waiting.remove(fitting[0])
            else:
                wait([started[case] for case in running], return_when=FIRST_COMPLETED)
    return [started[case].result() for case in cases if case in started]


def _gpu_gib(project: Project, case: str) -> float:
    """The most that a case takes of the card. One that does not say is given all of it."""
    if not project.uses_gpu(case):
        return 0
    said = project.notebook(case).metadata.get("casebook", {}).get("gpu_peak_gib", math.inf)
    if isinstance(said, bool) or not isinstance(said, int | float) or not said > 0:
        raise InputError(f"{case}: gpu_peak_gib in its metadata must be a positive number")
    return said


def _names_a_file(value: Any) -> bool:
    """Return whether a value, or an item of it, is the path of a file or a folder."""
    if isinstance(value, list | tuple):
        return any(map(_names_a_file, value))
    return isinstance(value, str) and os.path.exists(os.path.expanduser(value))


def _exercises(notebook: NotebookNode) -> list[str]:
    return [cell_digest(cell) for cell in code_cells(notebook) if "exercise" in tags(cell)]


def _mends(notebook: NotebookNode) -> list[tuple[str, str]]:
    statements = [one for cell in code_cells(notebook) for one in statements_of(cell)]
    return [
        (ast.unparse(call).partition(",")[0], ast.unparse(keyword.value))
        for call in claim_calls(statements, names_of_claim(notebook))
        for keyword in call.keywords
        if keyword.arg == "mended_in"
    ]
