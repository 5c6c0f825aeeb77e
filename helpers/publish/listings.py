"""What the book's lists say of a chapter. All of it is read from the notebook's first cell."""

import re
from typing import NamedTuple

from nbformat import NotebookNode

PARTS = ("Symptom", "Cause", "Fix")


class Summary(NamedTuple):
    """The title, and the first sentence of each paragraph that begins `**Symptom.**` and so on."""

    title: str
    symptom: str
    cause: str
    fix: str


def summary_of(notebook: NotebookNode) -> Summary | None:
    """None for a notebook that is no investigation, such as the primer."""
    text = next((cell.source for cell in notebook.cells if cell.cell_type == "markdown"), "")
    title = re.search(r"(?m)^# (.*)$", text)
    leads = [re.search(rf"(?ms)^\*\*{part}\.\*\*\s+(.*?)\.(\s|\Z)", text) for part in PARTS]
    if not title or not all(leads):
        return None
    return Summary(title[1].strip(), *(" ".join(lead[1].split()) for lead in leads if lead))
