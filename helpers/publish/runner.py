"""Execute one notebook with papermill, and keep what happened."""

import logging
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from helpers import machine
from helpers.publish.fingerprint import module_digests
from helpers.publish.kernel import Kernel, guarded_kernel
from helpers.publish.project import Project, read_notebook, tags, write_notebook
from helpers.publish.runs import FORMAT, Run, claims_in
from helpers.publish.scrub import scrub

TIMEOUT = 1800.0
ERROR_MARKER = "papermill-error-cell-tag"


def run_case(
    project: Project,
    case: str,
    out: Path,
    parameters: Mapping[str, Any] | None = None,
    *,
    timeout: float = TIMEOUT,
    pinned: Mapping[str, str] | None = None,
    progress: Callable[[str], None] = print,
) -> Run:
    """Run a case and write `out/CASE.ipynb`, however the run ends.

    A claim that depends on a library at its `pinned` version must hold, or the run has failed.
    """
    source, parameters = _blank(project.notebook(case)), dict(parameters or {})
    digests = module_digests(project.package)
    date, began = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
    ids = [cell.id for cell in source.cells if cell.cell_type == "code"]

    def announce(cell: NotebookNode, cell_index: int) -> None:
        if cell.id in ids:
            place = f"{ids.index(cell.id) + 1}/{len(ids)}"
            progress(f"{case}: {time.monotonic() - began:4.0f} s  cell {place} {cell.id}")

    with guarded_kernel(project.package, timeout) as kernel:
        notebook, crash = _execute(source, parameters, kernel, announce)
        seconds = round(time.monotonic() - began, 1)
        environment = kernel.evaluate("__import__('helpers.machine').machine.snapshot()")
        used = kernel.evaluate("list(__import__('sys').modules)") or digests
    if kernel.stopped:
        crash = f"{kernel.stopped} after {seconds:.0f} s"
    problem = _problem(notebook, crash) or _unsound_claim(notebook, pinned or {})
    notebook.metadata.casebook = {
        "format": FORMAT,
        "case": case,
        "status": kernel.stopped or ("failed" if problem else "passed"),
        "problem": problem,
        "date": date,
        "seconds": seconds,
        "parameters": parameters,
        "environment": environment or machine.installation(),
        "modules": {name: digest for name, digest in digests.items() if name in used},
    }
    scrub(notebook, project.root, parameters.values())
    write_notebook(notebook, out / f"{case}.ipynb")
    return Run(notebook)


def _blank(notebook: NotebookNode) -> NotebookNode:
    """The notebook without what an earlier execution, in JupyterLab say, left in it."""
    left = {"injected-parameters", ERROR_MARKER}
    notebook.cells = [cell for cell in notebook.cells if not left & set(tags(cell))]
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
            if output.output_type == "error":
                kind = "claim" if output.ename == "ClaimFailed" else f"{output.ename}:"
                message = re.sub(r"\s+", " ", output.evalue)[:400]
                return f"cell {cell.id}: {kind} {message}"
    if crash:
        started = [cell for cell in cells if cell.metadata.get("papermill", {}).get("start_time")]
        return f"cell {started[-1].id}: {crash}" if started else crash
    skipped = [cell.id for cell in cells if cell.execution_count is None]
    return f"cell {skipped[0]}: was not executed" if skipped else ""


def _unsound_claim(notebook: NotebookNode, pinned: Mapping[str, str]) -> str:
    seen = set()
    for cell in notebook.cells:
        for claim in claims_in(cell):
            where, library = f"cell {cell.id}: claim {claim['id']}", claim["depends_on"]
            installed = (claim["version"] or "").partition("+")[0]
            if claim["id"] in seen:
                return f"{where} is made twice"
            if claim["status"] == "failed":
                return f"{where} failed"
            if claim["status"] == "not reproduced" and pinned.get(library) == installed:
                return f"{where} is not reproduced, though {library} is at its pinned {installed}"
            seen.add(claim["id"])
    return ""
