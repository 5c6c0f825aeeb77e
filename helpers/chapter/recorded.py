"""Under a step that this machine cannot run, show what the chapter's record has there."""

from contextlib import suppress
from functools import cache
from html import escape
from typing import Any

from IPython import get_ipython

from helpers.chapter import claim_cards
from helpers.chapter.text import TONES, emit
from helpers.needs import Need


def follow_the_notebook() -> None:
    """From now on, look at each cell once it has run. Outside a kernel this does nothing."""
    shell = get_ipython()
    if hasattr(shell, "kernel") and _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    with suppress(Exception):  # a notebook must run with no record, or with a damaged one
        variables = get_ipython().user_ns
        unmet = {name for name, need in variables.items() if isinstance(need, Need) and not need}
        if unmet and result.success:
            show_record(result.info.raw_cell, unmet)


def show_record(source: str, unmet: set[str]) -> None:
    """If the cell with this code mentions an unmet need, show the record's outputs for it."""
    from helpers.publish.runs import is_claim

    case, cell_id, names = _cells().get(source.strip(), ("", "", set()))
    if not names & unmet or (record := _record(case)) is None:
        return
    twins = [cell for cell in record.notebook.cells if cell.id == cell_id]
    outputs = [
        output for cell in twins for output in cell.outputs if "recorded" not in _stored(output)
    ]
    claims = [_stored(output)["claim"] for output in outputs if is_claim(output)]
    here = [claim_cards.latest.get(claim["id"], claim) for claim in claims]
    missed = [
        then | {"sentence": now["sentence"], "unit": now["unit"]}
        for then, now in zip(claims, here, strict=True)
        if now["status"] == "not run" != then["status"]
    ]
    if not missed and any(now["status"] == "not run" for now in here):
        return  # the record lacks the same thing
    others = [_as_html(output) for output in outputs if not is_claim(output)]
    if parts := [*filter(None, others), *map(claim_cards.claim_card, missed)]:
        label = f"recorded on {record.card} on {record.facts.date[:10]}, and not measured here"
        edge = f"border:1px dashed {TONES['quiet']};padding:.4em .8em;margin:.3em 0"
        body = "".join(html for html, _ in parts)
        html = f'<div style="{edge}"><small><b>{escape(label)}</b></small>{body}</div>'
        emit(html, "\n".join([label, *(text for _, text in parts)]), recorded=True)


def _stored(output: Any) -> Any:
    return output.get("metadata", {}).get("casebook", {})


def _as_html(output: Any) -> tuple[str, str] | None:
    """Tables, figures and printed text. A widget needs its state, and so is left out."""
    if output.get("name") == "stdout":
        return f'<pre style="white-space:pre-wrap">{escape(output.text)}</pre>', output.text
    data = output.get("data", {})
    return (data["text/html"], data.get("text/plain", "")) if "text/html" in data else None


@cache
def _cells() -> dict[str, tuple[str, str, set[str]]]:
    """The case, id and variables of each cell of the book, by its code. Set-up is left out."""
    from helpers.publish.cells import code_cells, names_in
    from helpers.publish.project import Project

    project, found = Project.find(), {}
    for case in project.cases():
        for cell in code_cells(project.notebook(case)):
            if "start" not in (names := names_in(cell)) or "needs" not in names:
                found[cell.source.strip()] = case, cell.id, names
    return found


@cache
def _record(case: str) -> Any:
    from helpers.publish.project import Project
    from helpers.publish.runs import Run

    record = Run.find(Project.find().records, case)
    return record if record and record.card else None
