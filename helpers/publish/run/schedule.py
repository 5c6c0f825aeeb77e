"""Decide which cases need running, and run several at a time without disturbing a timing."""

import ast
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from nbformat import NotebookNode

from helpers.performance.exclusive import GRANT, REQUEST
from helpers.publish.notebooks import cell_digest, code_cells, statements_of, tags
from helpers.publish.project import Project
from helpers.publish.records.runs import Run
from helpers.publish.records.staleness.steps import claim_calls, names_of_claim
from helpers.publish.records.store import RunFolder
from helpers.publish.run.kernel import stopping_on_signals
from helpers.publish.run.parameters import defaults, had_parameters
from helpers.runtime import machine
from helpers.runtime.errors import InputError


class Turns:
    """The state that side-by-side runs share. The first in `queue` times once none is `working`.

    While any run is in the queue, no other starts a cell, so a timing waits for one cell at most
    of each other run, and for the timings ahead of it.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.working: set[Turn] = set()
        self.queue: list[Turn] = []


class Turn:
    """One run's access to the machine, and its clock. With no `turns`, it never waits.

    The runs are threads of this process. A kernel, or any process under it, asks to be alone
    through the two locks of `exclusive.alone`, which the system frees if their holder is killed.
    """

    def __init__(self, turns: Turns | None, folder: Path) -> None:
        self._shared, self._turns, self._folder = turns is not None, turns or Turns(), folder
        self._request = FileLock(folder / REQUEST)
        self._grant = FileLock(folder / GRANT, thread_local=False)
        self._began, self._waited = time.monotonic(), 0.0
        self._waiting_since: float | None = None
        self._over = False

    def seconds(self) -> float:
        """Return how long the run has taken, without the time that it spent waiting for others."""
        return (self._waiting_since or time.monotonic()) - self._began - self._waited

    def next_cell(self) -> None:
        """Give the machine up, and go on when no other run wants it alone."""
        with self._turns.changed:
            if self._shared and not self._grant.is_locked:
                self._grant.acquire()
            self._leave()
            self._wait_for(lambda: not self._turns.queue)
            self._turns.working.add(self)

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Take part in the turns until the block ends."""
        if self._shared:
            threading.Thread(target=self._answer_requests, daemon=True).start()
        try:
            self.next_cell()
            yield
        finally:
            with self._turns.changed:
                self._over = True
                self._leave()
                self._grant.release()

    def _answer_requests(self) -> None:
        turns = self._turns
        with turns.changed:
            while not self._over:
                turns.changed.wait(0.02)
                if self in turns.working and self._is_requested():
                    turns.working.remove(self)
                    turns.queue.append(self)
                    turns.changed.notify_all()
                    self._wait_for(lambda: self not in turns.queue or self._is_next())
                    if self in turns.queue:
                        self._grant.release()

    def _is_requested(self) -> bool:
        try:
            with self._request.acquire(blocking=False):
                return False
        except Timeout:
            return True

    def _is_next(self) -> bool:
        return self._turns.queue[0] is self and not self._turns.working

    def _wait_for(self, ready: Callable[[], bool]) -> None:
        since = self._waiting_since = time.monotonic()
        self._turns.changed.wait_for(ready)
        self._waited += time.monotonic() - since
        self._waiting_since = None

    def _leave(self) -> None:
        self._turns.working.discard(self)
        self._turns.queue[:] = [turn for turn in self._turns.queue if turn is not self]
        self._turns.changed.notify_all()


def reusable(project: Project, case: str, out: Path, parameters: Mapping[str, Any]) -> Run | None:
    """Return the run in `out`, if it passed with this code, these parameters and these packages."""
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
    same &= _fix_releases(run.notebook) == _fix_releases(
        project.notebook(case)
    )  # `report` reads the run's own
    return run if same and had_parameters(run, project, parameters) else None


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
    """Return a case's peak GPU memory. One that does not say is given the whole GPU."""
    if not project.uses_gpu(case):
        return 0
    peak = project.notebook(case).metadata.get("casebook", {}).get("gpu_peak_gib", math.inf)
    if isinstance(peak, bool) or not isinstance(peak, int | float) or not peak > 0:
        raise InputError(f"{case}: gpu_peak_gib in its metadata must be a positive number")
    return peak


def _names_a_file(value: Any) -> bool:
    """Return whether a value, or an item of it, is the path of a file or a folder."""
    if isinstance(value, list | tuple):
        return any(map(_names_a_file, value))
    return isinstance(value, str) and os.path.exists(os.path.expanduser(value))


def _exercises(notebook: NotebookNode) -> list[str]:
    return [cell_digest(cell) for cell in code_cells(notebook) if "exercise" in tags(cell)]


def _fix_releases(notebook: NotebookNode) -> list[tuple[str, str]]:
    statements = [one for cell in code_cells(notebook) for one in statements_of(cell)]
    return [
        (ast.unparse(call).partition(",")[0], ast.unparse(keyword.value))
        for call in claim_calls(statements, names_of_claim(notebook))
        for keyword in call.keywords
        if keyword.arg == "mended_in"
    ]
