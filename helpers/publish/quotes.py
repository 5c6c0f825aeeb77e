"""Claims' values in prose. An author writes {{id}}, and a recorded notebook holds the number."""

import re
from collections.abc import Callable
from html import escape

from nbformat import NotebookNode

from helpers.errors import InputError
from helpers.publish.runs import Run
from helpers.values import worded

ID = r"[a-z0-9]+(?:-[a-z0-9]+)*"
PLACEHOLDER = re.compile(rf"\{{\{{\s*({ID})\s*\}}\}}")
QUOTE = re.compile(rf'{PLACEHOLDER.pattern}|<span data-claim="({ID})">[^<]*</span>')
CODE_OR_MATHS = re.compile(r"(```(?!\{).*?```|(?<!`)`[^`\n]+`|\$\$.*?\$\$)", re.DOTALL)


def requoted(cell: NotebookNode, run: Run, spell: Callable[[str, str | None], str]) -> str:
    """A Markdown cell with `spell(id, value)` for each quote. A claim that did not run has None."""
    claims = run.claims

    def value(match: re.Match[str]) -> str:
        if (id := match[1] or match[2]) not in claims:
            where = f"{run.facts.case}: cell {cell.id}"
            raise InputError(f"{where} quotes {{{{{id}}}}}, which is no claim")
        return spell(id, None if claims[id]["status"] == "not run" else worded(claims[id]["value"]))

    parts = CODE_OR_MATHS.split(cell.source)
    parts[::2] = [QUOTE.sub(value, prose) for prose in parts[::2]]
    return "".join(parts)


def write_values(notebook: NotebookNode, record: Run) -> bool:
    """Put the record's values in a notebook's prose, so that it reads properly anywhere."""

    def span(id: str, value: str | None) -> str:
        return f'<span data-claim="{id}">{escape(value or "(not run)")}</span>'

    changed = False
    for cell in notebook.cells:
        if cell.cell_type == "markdown" and (text := requoted(cell, record, span)) != cell.source:
            cell.source, changed = text, True
    return changed
