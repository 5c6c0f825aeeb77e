"""Execute one notebook with papermill, and keep what happened."""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from papermill.engines import NBClientEngine, papermill_engines

from helpers.claim_status import NEWS, status_of
from helpers.publish.cells import INJECTED, code_cells, measures, presents
from helpers.publish.credentials import Credentials, credentials_in
from helpers.publish.jupyter_kernel import Kernel, guarded_kernel
from helpers.publish.learners import forgive_work, is_forgiven
from helpers.publish.observer import Observer, data_of
from helpers.publish.parameters import credentials_among, redacted, signatures
from helpers.publish.project import Project, read_notebook, tags, write_notebook
from helpers.publish.rerun import take_repeats, with_repeats
from helpers.publish.runs import FORMAT, Run, claims_in, contents_of
from helpers.publish.scrub import mask_credentials, scrub
from helpers.publish.staleness.basis import altering_cells, basis_of
from helpers.publish.staleness.definitions import Package
from helpers.publish.staleness.loaded_files import loaded_files, watch_files
from helpers.publish.staleness.measured_code import steps_of
from helpers.publish.staleness.own_code import own_code_of, uses_of_helpers
from helpers.publish.staleness.own_files import OwnFiles
from helpers.publish.turns import Turn, Turns
from helpers.publish.widgets import keep_widgets, state_of
from helpers.runtime import machine

TIMEOUT = 1800.0
ERROR_MARKER = "papermill-error-cell-tag"
ENGINE = "casebook"


class _SavesAtTheEnd(NBClientEngine):
    """papermill's own engine writes the whole notebook twice for each cell.

    Its option against that also drops the last save, which keeps the output of a killed kernel.
    """

    @classmethod
    def execute_managed_notebook(cls, nb_man: Any, *arguments: Any, **options: Any) -> Any:
        path, nb_man.output_path = nb_man.output_path, None
        try:
            return super().execute_managed_notebook(nb_man, *arguments, **options)
        finally:
            nb_man.output_path = path


papermill_engines.register(ENGINE, _SavesAtTheEnd)


def run_case(
    project: Project,
    case: str,
    out: Path,
    parameters: Mapping[str, Any] | None = None,
    *,
    timeout: float = TIMEOUT,
    pinned: Mapping[str, str] | None = None,
    progress: Callable[[str], None] = print,
    rerun: bool = False,
    turns: Turns | None = None,
) -> Run:
    """Run a case and write `out/CASE.ipynb`, however the run ends.

    A claim that depends on a library at its `pinned` version must hold, or the run has failed.
    With `rerun`, so it has if a cell gives another result when it is run again.
    """
    source, parameters = _blank(project.notebook(case)), dict(parameters or {})
    package = Package(project.package)  # as it is now, whatever is edited during the run
    own, steps = OwnFiles(project), steps_of(source, package)
    date = datetime.now(UTC).isoformat(timespec="seconds")
    planned = with_repeats(source, bool(parameters)) if rerun else source
    ids = [cell.id for cell in code_cells(planned)]

    def announce(cell: NotebookNode, cell_index: int) -> None:
        observer.reach(cell.id)
        turn.next_cell()
        if cell.id in ids:
            place = f"{ids.index(cell.id) + 1}/{len(ids)}"
            name = cell.metadata.get("repeats", cell.id)
            progress(f"{case}: {turn.seconds():4.0f} s  cell {place} {name}")

    with tempfile.TemporaryDirectory() as folder:
        watch_files(own, Path(folder))
        observer, turn = Observer(source, Path(folder)), Turn(turns, Path(folder))
        guard = guarded_kernel(project.package, timeout, Path(folder), turn.seconds)
        with turn.taken(), guard as kernel:
            notebook, crash = _execute(planned, parameters, kernel, announce)
            observer.reach(None)
            seconds = round(turn.seconds(), 1)
            environment = kernel.evaluate(
                "__import__('helpers.runtime.machine').runtime.machine.snapshot()"
            )
            # The kernel is about to be killed, so its temporary folders must go now.
            kernel.evaluate("__import__('weakref').finalize._exitfunc()")
        # What is loaded after the last step, by an exercise say, is behind no measurement.
        last = observer.seen.get(steps[-1].cell) if steps else None
        loaded = loaded_files(own, Path(folder), last.logged if last else None)
        own_code = own_code_of(own, loaded.files, loaded.generated, source, steps)
        own_uses = uses_of_helpers(loaded.files, package)
    credentials = _credentials(source, parameters, observer)
    hidden = redacted(parameters, credentials)
    mask_credentials(notebook, credentials, parameters | hidden)
    if kernel.stopped:
        crash = f"{kernel.stopped} after {seconds:.0f} s"
    differs = take_repeats(notebook, observer)
    problem = _problem(notebook, "" if differs and _finished(notebook) else crash)
    problem = problem or differs or unsound_claim(notebook, pinned or {})
    observer.store_data(notebook, credentials, hidden)
    keep_widgets(notebook, state_of(notebook))
    measured = observer.used_by(list(filter(measures, notebook.cells))) | loaded.unwatched
    presented = observer.used_by(list(filter(presents, notebook.cells)))
    basis = basis_of(steps, package, measured, presented, own_uses)
    basis["altering"] = altering_cells(source, steps, observer.altered_unseen)
    notebook.metadata.casebook = {
        "format": FORMAT,
        "case": case,
        "status": kernel.stopped or ("failed" if problem else "passed"),
        "problem": problem,
        "date": date,
        "seconds": seconds,
        "parameters": parameters | hidden,
        "hidden_parameters": signatures(project, {name: parameters[name] for name in hidden}),
        "environment": environment or machine.installation(),
        "installed": machine.installed_digest(),
        "cells_with_data": [cell.id for cell in code_cells(notebook) if data_of(cell)],
        "contents": contents_of(notebook),
        "basis": basis,
        "own_code": own_code,
    }
    scrub(notebook, project.root, parameters.values())
    write_notebook(notebook, out / f"{case}.ipynb")
    return Run(notebook)


def _credentials(
    source: NotebookNode, parameters: Mapping[str, Any], observer: Observer
) -> Credentials:
    """Return the run's credentials. A word that the notebook itself spells out is no secret."""
    known = credentials_in(os.environ) | observer.credentials | credentials_among(parameters)
    text = "\n".join(cell.source for cell in source.cells)
    return Credentials(value for value in known if not (value.isalpha() and value in text))


def _blank(notebook: NotebookNode) -> NotebookNode:
    """The notebook without what an earlier execution, in JupyterLab say, left in it."""
    left = {INJECTED, ERROR_MARKER}
    notebook.cells = [cell for cell in notebook.cells if not left & set(tags(cell))]
    forgive_work(notebook)
    notebook.metadata.pop("widgets", None)
    notebook.metadata.kernelspec = dict(name="python3", display_name="Python 3", language="python")
    return notebook


def _execute(
    source: NotebookNode, parameters: dict[str, Any], kernel: Kernel, announce: Callable[..., None]
) -> tuple[NotebookNode, str]:
    """The executed notebook, and why it ended early if no cell says so itself."""
    crash = ""
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "run.ipynb")
        nbformat.write(source, saved)
        try:
            papermill.execute_notebook(
                source,
                str(saved),
                parameters,
                engine_name=ENGINE,
                progress_bar=False,
                km=kernel,
                on_cell_execute=announce,
            )
        except papermill.PapermillExecutionError:
            pass
        except DeadKernelError:
            crash = "the kernel died, perhaps for lack of memory"
        except RuntimeError as error:
            crash = f"the kernel did not start: {error}"
        notebook = read_notebook(saved)
    notebook.cells = [cell for cell in notebook.cells if ERROR_MARKER not in tags(cell)]
    notebook.metadata.pop("papermill", None)
    return notebook, crash


def _problem(notebook: NotebookNode, crash: str) -> str:
    """One line that names the cell, and the claim if one failed. Empty if all went well."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    for cell in cells:
        for output in cell.outputs:
            if output.output_type == "error" and not is_forgiven(cell):
                kind = "claim" if output.ename == "ClaimFailed" else f"{output.ename}:"
                message = re.sub(r"\s+", " ", output.evalue)[:400]
                return f"cell {cell.id}: {kind} {message}"
    if crash:
        started = [cell for cell in cells if cell.metadata.get("papermill", {}).get("start_time")]
        return f"cell {started[-1].id}: {crash}" if started else crash
    skipped = [cell.id for cell in cells if cell.execution_count is None]
    return f"cell {skipped[0]}: was not executed" if skipped else ""


def _finished(notebook: NotebookNode) -> bool:
    return all(cell.execution_count for cell in code_cells(notebook) if cell.source.strip())


def unsound_claim(notebook: NotebookNode, pinned: Mapping[str, str]) -> str:
    """The first claim that fails a run without stopping it. Empty if there is none."""
    seen = set()
    for cell in notebook.cells:
        for claim in claims_in(cell):
            where, library = f"cell {cell.id}: claim {claim['id']}", claim["depends_on"]
            installed = (claim["version"] or "").partition("+")[0]
            if claim["id"] in seen:
                return f"{where} is made twice"
            if claim["status"] == "failed":
                return f"{where} failed"
            if (status := status_of(claim)) in NEWS and pinned.get(library) == installed:
                return f"{where} is {status}, though {library} is at its pinned {installed}"
            seen.add(claim["id"])
    return ""
