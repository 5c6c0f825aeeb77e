"""Where runs are kept: in a folder of runs, and once adopted, as the book's records.

In a folder of runs, a run that does not pass never destroys one that did:

    CASE.ipynb               the latest run that ended, however it ended
    last-passed/CASE.ipynb   the run that passed before it, until the case passes again
    CASE.unfinished/         where a run is written; it stays behind if the command is killed

Files only ever move by renaming, so a kill or a full disk at any moment loses no passed run.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from helpers.chapter.claim_status import status_of
from helpers.publish.markdown import write_values
from helpers.publish.notebooks import read_notebook
from helpers.publish.project import Project, write_notebook, write_whole
from helpers.publish.records.runs import Run
from helpers.runtime.errors import InputError

LAST_PASSED, UNFINISHED = "last-passed", ".unfinished"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def latest(self, case: str) -> Path:
        return self.path / f"{case}.ipynb"

    def last_passed(self, case: str) -> Path:
        return self.path / LAST_PASSED / f"{case}.ipynb"

    def unfinished(self) -> list[str]:
        """Return the cases whose newest run was killed, or is still going."""
        return sorted(path.stem for path in self.path.glob(f"*{UNFINISHED}"))

    def add(self, case: str, run_into: Callable[[Path], Run]) -> Run:
        """Call `run_into(folder)`, which writes `folder/CASE.ipynb`, and make that the latest."""
        work = self.path / f"{case}{UNFINISHED}"
        work.mkdir(parents=True, exist_ok=True)
        run = run_into(work)
        new, latest, kept = work / f"{case}.ipynb", self.latest(case), self.last_passed(case)
        if latest.exists():
            shutil.copymode(latest, new)
        if not run.passed and _says_passed(latest):
            kept.parent.mkdir(exist_ok=True)
            latest.replace(kept)
        new.replace(latest)
        if run.passed:
            kept.unlink(missing_ok=True)
        shutil.rmtree(work)
        return run


def _says_passed(path: Path) -> bool:
    """Return whether a file is a passed run, even in a format that this release cannot read."""
    try:
        facts = read_notebook(path).metadata.get("casebook")
    except InputError:
        return False
    return isinstance(facts, dict) and facts.get("status") == "passed"


def adopt(project: Project, path: Path) -> Run:
    """Copy a run, byte for byte, to be its case's record, and quote its values in the prose."""
    run = Run.read(path)
    case = run.facts.case
    if case not in project.cases():
        raise InputError(f"{path}: refused: there is no case {case!r}")
    if not run.passed:
        raise InputError(f"{path}: refused: the run {_ended(run)}: {run.facts.problem}")
    if run.gpu is None and project.uses_gpu(case):
        raise InputError(f"{path}: refused: it ran on a CPU")
    if reason := run.staleness(project, case):
        raise InputError(f"{path}: refused: it is stale: {reason}")
    write_whole(project.records / f"{case}.ipynb", path.read_bytes())
    source = project.root / "notebooks" / f"{case}.ipynb"
    notebook = read_notebook(source)
    if write_values(notebook, run):
        write_notebook(notebook, source)
    return run


def look_up(project: Project, case: str) -> tuple[Run | None, str | None]:
    """Return the case's record, and what is wrong with it, if anything is.

    A case that needs no GPU may do without one, since any build can run it.
    """
    record, on_gpu = Run.find(project.records, case), project.uses_gpu(case)
    if record is None:
        return None, "missing" if on_gpu else None
    if not record.passed or (on_gpu and record.gpu is None):
        return record, f"not valid: it is not a passed run{' on a GPU' if on_gpu else ''}"
    reason = record.staleness(project, case)
    return record, reason and f"stale: {reason}"


def can_be_shown(project: Project, case: str, record: Run | None, trouble: str | None) -> bool:
    """Return whether a page may show the record. It may if only a helper has changed."""
    if record is None or trouble is None:
        return record is not None
    return trouble.startswith("stale") and not record.changes(project, case).cell


def kind_of(project: Project, case: str) -> str:
    return "GPU record" if project.uses_gpu(case) else "record"


def status_report(project: Project) -> dict[str, Any]:
    """Return what `casebook status --json` prints."""
    report = {}
    for case in project.cases():
        record, trouble = look_up(project, case)
        claims = record.claims if record else {}
        report[case] = {
            "device": record and record.gpu,
            "stale": trouble is not None,
            "claims": {
                id: {"status": status_of(c), "value": c["value"]} for id, c in claims.items()
            },
        }
    return report


def _ended(run: Run) -> str:
    return "was interrupted" if run.facts.status == "interrupted" else str(run.facts.status)
