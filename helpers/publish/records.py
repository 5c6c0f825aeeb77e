"""The records: adopting a run as one, and saying whether each is current."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from helpers.claim_status import status_of
from helpers.publish.project import Project, read_notebook, write_notebook, write_whole
from helpers.publish.quotes import write_values
from helpers.publish.runs import Run
from helpers.runtime.errors import InputError
from helpers.values import worded


def adopt(project: Project, path: Path) -> Run:
    """Copy a run, byte for byte, to be its case's record, and quote its values in the prose."""
    run = Run.read(path)
    case = run.facts.case
    if case not in project.cases():
        raise InputError(f"{path}: refused: there is no case {case!r}")
    if not run.passed:
        raise InputError(f"{path}: refused: the run {_ended(run)}: {run.facts.problem}")
    if run.card is None and project.uses_gpu(case):
        raise InputError(f"{path}: refused: it ran on a CPU")
    if reason := run.staleness(project, case):
        raise InputError(f"{path}: refused: it is stale: {reason}")
    write_whole(project.records / f"{case}.ipynb", path.read_bytes())
    source = project.root / "notebooks" / f"{case}.ipynb"
    with suppress(InputError):  # a quote of no claim is the build's to report
        if write_values(notebook := read_notebook(source), run):
            write_notebook(notebook, source)
    return run


def look_up(project: Project, case: str) -> tuple[Run | None, str | None]:
    """The case's record, and what is wrong with it, if anything is.

    A case that needs no GPU may do without one, since any build can run it.
    """
    record, on_gpu = Run.find(project.records, case), project.uses_gpu(case)
    if record is None:
        return None, "missing" if on_gpu else None
    if not record.passed or (on_gpu and record.card is None):
        return record, f"not valid: it is not a passed run{' on a GPU' if on_gpu else ''}"
    reason = record.staleness(project, case)
    return record, reason and f"stale: {reason}"


def can_be_shown(project: Project, case: str, record: Run | None, trouble: str | None) -> bool:
    """Whether a page may show the record. It may if nothing but a helper has changed."""
    if record is None or trouble is None:
        return record is not None
    return trouble.startswith("stale") and not record.changes(project, case).cell


def kind_of(project: Project, case: str) -> str:
    return "GPU record" if project.uses_gpu(case) else "record"


def status(project: Project) -> dict[str, Any]:
    """What `casebook status --json` prints."""
    report = {}
    for case in project.cases():
        record, trouble = look_up(project, case)
        claims = record.claims if record else {}
        report[case] = {
            "device": record and record.card,
            "stale": trouble is not None,
            "claims": {
                id: {"status": status_of(c), "value": c["value"]} for id, c in claims.items()
            },
        }
    return report


def differences(run: Run, record: Run) -> list[str]:
    """One line for each claim whose status or value is not the record's."""
    here, there = run.claims, record.claims
    lines = [
        f"{id}: {outcome(here.get(id))} here; {outcome(there.get(id))} in the record"
        for id in here | there
        if outcome(here.get(id)) != outcome(there.get(id))
        and here.get(id, {}).get("status") != "not run"
    ]
    skipped = [id for id in there if here.get(id, {}).get("status") == "not run"]
    skipped = [id for id in skipped if there[id]["status"] != "not run"]
    return [*lines, f"not run here: {', '.join(skipped)}"] if skipped else lines


def outcome(claim: Any) -> str:
    """Such as "held (0.33)"."""
    if claim is None:
        return "absent"
    if claim["status"] == "not run":
        return "not run"
    return f"{status_of(claim)} ({worded(claim['value'])})"


def _ended(run: Run) -> str:
    return "was interrupted" if run.facts.status == "interrupted" else str(run.facts.status)
