"""Join today's notebook to a run: the run's measurements, shown by today's present cells."""

import ast
import copy
import hashlib
import importlib.metadata
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from helpers.performance.exclusive import PRESENTING
from helpers.publish.notebooks import (
    cell_digest,
    code_cells,
    keep_widgets,
    measures,
    names_in,
    presents,
    statements_of,
    tags,
    widget_state,
)
from helpers.publish.project import Project, write_whole
from helpers.publish.records.reads import deleted_by, reads_in
from helpers.publish.records.runs import Run, claims_in, is_claim
from helpers.publish.records.staleness.definitions import Package
from helpers.publish.records.staleness.own_code import OwnFiles
from helpers.publish.records.staleness.steps import (
    Step,
    claim_calls,
    names_of_claim,
    reworded,
    steps_of,
)
from helpers.publish.records.staleness.syntax import within
from helpers.publish.run.kernel import importing
from helpers.publish.site.presenter import JOB, RESULT
from helpers.runtime.errors import Failure
from helpers.runtime.process import run_captured

NOTHING_ELSE = {  # no GPU, no network for models, and figures drawn as a notebook draws them
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    "OMP_NUM_THREADS": "1",
    PRESENTING: "1",
}


def presented(project: Project, runs: Mapping[str, Run]) -> dict[str, Run]:
    """Return each run as if today's notebook had made it. Its measuring cells must be unchanged."""
    package = Package(project.package)
    with_data = {case: run for case, run in runs.items() if run.has_data}
    sources = {case: project.notebook(case) for case in with_data}
    steps = {case: steps_of(source, package) for case, source in sources.items()}
    jobs = {case: _job(sources[case], run, steps[case], package) for case, run in with_data.items()}
    results = _results(project, jobs)
    return dict(runs) | {
        case: _joined(project, case, run, run.twins(steps[case]), results[case])
        for case, run in with_data.items()
    }


def _job(source: NotebookNode, run: Run, steps: list[Step], package: Package) -> dict[str, Any]:
    cells, twins, claim_names = [], run.twins(steps), names_of_claim(source)
    with_data = list(run.data_for(source, steps))
    reads = list(reads_in(with_data))
    for read in reads:
        if missing := read.missing():
            raise Failure(
                f"{run.facts.case}: the present cell {read.cell} reads {missing}, which is not in "
                "the record, as no present cell read it then; run the case again"
            )
    for cell, data in with_data:
        twin = twins.get(cell.id)
        claims = list(_rewordings(twin, cell, claim_names)) if twin else []
        cells.append(
            {
                "id": cell.id,
                "data": data,
                "imports": _import_statements(statements_of(cell)) if measures(cell) else [],
                "reworded": claims,
                "source": cell.source if presents(cell) else "",
                "names": sorted(names_in(cell) | {r.name for r in reads if r.cell == cell.id}),
                "deleted": sorted(deleted_by(cell)) if presents(cell) else [],
            }
        )
    classes = package.classes if any(cell["source"] for cell in cells) else {}
    return dict(cells=cells, classes=classes, claims=run.claims, environment=run.facts.environment)


def _import_statements(statements: list[ast.stmt]) -> list[list[str]]:
    """Return each name that some code imports, with a statement that imports only that name."""
    found = []
    for node in within(statements):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for one in node.names:
                single = copy.copy(node)
                single.names = [one]
                found.append([one.asname or one.name.partition(".")[0], ast.unparse(single)])
    return found


def _rewordings(then: NotebookNode, now: NotebookNode, names: set[str]) -> Iterator[Any]:
    """Yield the claims that a measuring cell made, in today's words."""
    if claims := claims_in(then):
        old, new = (list(claim_calls(statements_of(cell), names)) for cell in (then, now))
        pairs = list(zip(old, new, strict=True)) if len(old) == len(new) else []
        for claim in claims:
            yield next(filter(None, (reworded(claim, *pair) for pair in pairs)), claim)


def _results(project: Project, jobs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Run the jobs. A result is kept, and used again while its job and all code are the same."""
    book = project.package / "shipped"  # in an installed package; no cell imports from it
    files = [p for p in sorted(project.package.rglob("[!.]*.py")) if not p.is_relative_to(book)]
    own = OwnFiles(project)
    code = hashlib.sha256(b"".join(path.read_bytes() for path in [*files, *own.modules]))
    for name in ("matplotlib", "ipywidgets", "torch", "numpy", "pygments"):
        code.update(importlib.metadata.version(name).encode())
    results, todo, cache = {}, {}, project.output / "presented"
    for case, job in jobs.items():
        text = json.dumps(job | {"folders": list(map(str, own.folders))}).encode()
        kept = cache / case / f"{hashlib.sha256(code.digest() + text).hexdigest()[:32]}.json"
        try:
            results[case] = json.loads(kept.read_bytes())
        except (OSError, ValueError):
            if any(cell["source"] or cell["reworded"] for cell in job["cells"]):
                todo[case] = text, kept
            results[case] = {"cells": {}, "widgets": {}}
    with tempfile.TemporaryDirectory() as scratch:
        for case, (text, _) in todo.items():
            write_whole(Path(scratch, case, JOB), text)
        log = _start_presenter(project, scratch, list(todo)) if todo else ""
        for case, (_, kept) in todo.items():
            if not (path := Path(scratch, case, RESULT)).exists():
                raise Failure(f"{case}: its present cells crashed, or did not end\n{log}".strip())
            results[case] = json.loads(path.read_bytes())
            if not any(cell["error"] for cell in results[case]["cells"].values()):
                for old in kept.parent.glob("*.json"):
                    old.unlink(missing_ok=True)
                write_whole(kept, path.read_bytes())
    return results


def _start_presenter(project: Project, scratch: str, cases: list[str]) -> str:
    command = [sys.executable, "-m", "helpers.publish.site.presenter"]
    command += [str(Path(scratch, case)) for case in cases]
    empty = dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "IPYTHONDIR"], str(Path(scratch, ".empty")))
    env = importing(project.package) | NOTHING_ELSE | empty
    ended = run_captured(command, env, cwd=Path(scratch))
    return "\n".join(ended.stderr.splitlines()[-10:])


def _joined(
    project: Project, case: str, run: Run, twins: dict[str, NotebookNode], result: dict[str, Any]
) -> Run:
    notebook, cells = project.notebook(case), []
    then = {cell_digest(cell): cell for cell in code_cells(run.notebook)}
    for cell in code_cells(notebook):
        rerun = result["cells"].get(cell.id, {"outputs": [], "error": ""})
        outputs = nbformat.from_dict(rerun["outputs"])
        if rerun["error"]:
            # A helper that has changed may no longer suit the data. The run's own output is true.
            if cell_digest(cell) not in then or not run.staleness(project, case):
                raise Failure(f"{case}: the present cell {cell.id} failed: {rerun['error']}")
            outputs = then[cell_digest(cell)].outputs
        elif measures(cell):
            cards, old = iter(outputs), twins[cell.id].outputs if cell.id in twins else []
            outputs = [next(cards) if is_claim(output) else output for output in old]
        if presents(cell) or measures(cell):
            cell.outputs = outputs
            cells.append(cell)
    notebook.cells = cells + [c for c in code_cells(run.notebook) if "exercise" in tags(c)]
    notebook.metadata = copy.copy(run.notebook.metadata)
    keep_widgets(notebook, widget_state(run.notebook) | result["widgets"])
    return Run(notebook)
