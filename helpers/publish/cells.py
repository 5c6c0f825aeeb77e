"""The three kinds of code cell: those that measure, those that present, and exercises."""

import ast
from collections.abc import Iterator

from nbformat import NotebookNode

from helpers.publish.fingerprint import python_of
from helpers.publish.project import tags
from helpers.publish.staleness.syntax import Reading, Target, bound_by

INJECTED = "injected-parameters"  # papermill's tag on the cell that it adds


def code_cells(notebook: NotebookNode) -> Iterator[NotebookNode]:
    return (cell for cell in notebook.cells if cell.cell_type == "code")


def measures(cell: NotebookNode) -> bool:
    return cell.cell_type == "code" and not {"present", "exercise"} & set(tags(cell))


def presents(cell: NotebookNode) -> bool:
    return cell.cell_type == "code" and "present" in tags(cell) and "exercise" not in tags(cell)


def statements_of(cell: NotebookNode) -> list[ast.stmt]:
    """The cell's code. If it does not parse, one statement holds its text."""
    try:
        return ast.parse(python_of(cell)).body
    except (SyntaxError, ValueError):
        return ast.parse(f"unparsed({cell.source!r})").body


def names_in(cell: NotebookNode) -> set[str]:
    """Every variable that the cell's code mentions, in any scope."""
    nodes = (node for statement in statements_of(cell) for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def inputs_of(cell: NotebookNode) -> set[str]:
    """The variables that the cell reads from other cells."""
    statements = statements_of(cell)
    reading = Reading(statements, lambda path, _: Target(path))
    return reading.now | (reading.later - bound_by(statements))
