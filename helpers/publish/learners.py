"""Keep a learner's work in a notebook from counting as a measurement, or from failing a run."""

import re

from nbformat import NotebookNode

ADDED = "learner"  # the tag of a cell that a learner has added
UNANSWERED = re.compile(r"\.check\(\s*\.\.\.\s*\)")


def mark_added_cells(notebook: NotebookNode) -> NotebookNode:
    """Under the heading "Exercises", a code cell with no tags is an exercise cell too."""
    inside = False
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            headings = re.findall(r"(?m)^##? (.*?)\s*$", cell.source)
            inside = headings[-1] == "Exercises" if headings else inside
        elif cell.cell_type == "code" and inside and not cell.metadata.get("tags"):
            cell.metadata.tags = ["exercise", ADDED]
    return notebook


def has_work(notebook: NotebookNode) -> bool:
    """Whether someone has added a cell to the exercises, or put an answer in one."""
    return any(
        ADDED in _tags(cell) or (".check(" in cell.source and not UNANSWERED.search(cell.source))
        for cell in notebook.cells
        if "exercise" in _tags(cell)
    )


def forgive_work(notebook: NotebookNode) -> None:
    """Let a run go on past an error in an exercise. An untouched notebook's solutions must pass."""
    worked = has_work(notebook)
    for cell in notebook.cells:
        theirs = not {"solution", "checker"} & set(_tags(cell))
        if "exercise" in _tags(cell) and (worked or theirs):
            cell.metadata.tags = list(dict.fromkeys([*_tags(cell), "raises-exception"]))


def is_forgiven(cell: NotebookNode) -> bool:
    return {"exercise", "raises-exception"} <= set(_tags(cell))


def _tags(cell: NotebookNode) -> list[str]:
    return list(cell.metadata.get("tags", []))
