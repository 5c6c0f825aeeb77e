"""Reading a notebook, and what its cells are: they measure, present or set an exercise."""

import ast
import hashlib
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.inputtransformer2 import TransformerManager
from nbformat import NotebookNode

from helpers.runtime.errors import InputError

INJECTED = "injected-parameters"  # papermill's tag on the cell that it adds

ADDED = "learner"  # the tag of a cell that a learner has added
UNANSWERED = re.compile(r"\.check\(\s*\.\.\.\s*\)")

WIDGET_STATE, WIDGET_VIEW = (
    f"application/vnd.jupyter.widget-{part}+json" for part in ("state", "view")
)


def read_notebook(path: Path) -> NotebookNode:
    """Read a notebook in any Unicode encoding. A cell without an id gets one."""
    try:
        data = _json_in(path.read_bytes())
        if data["nbformat"] != 4:
            raise ValueError(f"it has notebook format {data['nbformat']!r}, not 4")
        data.update(nbformat=4, nbformat_minor=max(5, int(data["nbformat_minor"])))
        spare = _spare_ids(data["cells"])
        ids = [cell.setdefault("id", id) for cell, id in zip(data["cells"], spare, strict=True)]
        if repeated := [name for name in ids if ids.count(name) > 1]:
            raise ValueError(f"two cells have the id {repeated[0]!r}")
        nbformat.validate(data)
        return nbformat.v4.to_notebook(data)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: not a notebook: the JSON has another structure") from error
    except (ValueError, nbformat.ValidationError) as error:
        raise InputError(f"{path}: not a notebook: {str(error).splitlines()[0][:200]}") from error


def _json_in(content: bytes) -> Any:
    """Return the file's value. If git has left something else there, the error says so."""
    text = content.decode(json.detect_encoding(content))
    if text.startswith("version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; `git lfs pull` fetches the file")
    if marker := re.search(r"(?m)^(<{7}|>{7})( |\r?$)", text):
        line = text.count("\n", 0, marker.start()) + 1
        raise ValueError(f"it has a merge conflict marker at line {line}; resolve the conflict")
    return json.loads(text)


def _spare_ids(cells: list[dict[str, Any]]) -> list[str]:
    """Return an id for each cell: the one that Colab moved into its metadata, if that is unique."""
    moved = [str(cell["metadata"].get("id", "")) for cell in cells]
    return [
        id if moved.count(id) == 1 and re.fullmatch(r"[\w-]{1,64}", id, re.ASCII) else f"cell-{n}"
        for n, id in enumerate(moved, 1)
    ]


def tags(cell: NotebookNode) -> list[str]:
    return list(cell.metadata.get("tags", []))


def code_cells(notebook: NotebookNode) -> Iterator[NotebookNode]:
    return (cell for cell in notebook.cells if cell.cell_type == "code")


def measures(cell: NotebookNode) -> bool:
    return cell.cell_type == "code" and not {"present", "exercise"} & set(tags(cell))


def presents(cell: NotebookNode) -> bool:
    return cell.cell_type == "code" and "present" in tags(cell) and "exercise" not in tags(cell)


def statements_of(cell: NotebookNode) -> list[ast.stmt]:
    """Return the cell's code. If it does not parse, one statement holds its text."""
    try:
        return ast.parse(python_of(cell)).body
    except (SyntaxError, ValueError):
        return ast.parse(f"unparsed({cell.source!r})").body


def names_in(cell: NotebookNode) -> set[str]:
    """Return every variable that the cell's code mentions, in any scope."""
    nodes = (node for statement in statements_of(cell) for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def data_of(cell: NotebookNode) -> dict[str, Any]:
    """Return what `store_data` gave a cell."""
    stored = cell.metadata.get("casebook", {}).get("data", {})
    return {name: json.loads(text) for name, text in stored.items()}


def mark_added_cells(notebook: NotebookNode) -> NotebookNode:
    """Tag each untagged code cell under the heading "Exercises" as a learner's exercise cell."""
    inside = False
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            headings = re.findall(r"(?m)^##? (.*?)\s*$", cell.source)
            inside = headings[-1] == "Exercises" if headings else inside
        elif cell.cell_type == "code" and inside and not cell.metadata.get("tags"):
            cell.metadata.tags = ["exercise", ADDED]
    return notebook


def has_work(notebook: NotebookNode) -> bool:
    """Return whether someone has added a cell to the exercises, or put an answer in one."""
    return any(
        ADDED in tags(cell) or (".check(" in cell.source and not UNANSWERED.search(cell.source))
        for cell in notebook.cells
        if "exercise" in tags(cell)
    )


def forgive_work(notebook: NotebookNode) -> None:
    """Let a run go on past an error in an exercise. An untouched notebook's solutions must pass."""
    worked = has_work(notebook)
    for cell in notebook.cells:
        theirs = not {"solution", "checker"} & set(tags(cell))
        if "exercise" in tags(cell) and (worked or theirs):
            cell.metadata.tags = list(dict.fromkeys([*tags(cell), "raises-exception"]))


def is_forgiven(cell: NotebookNode) -> bool:
    return {"exercise", "raises-exception"} <= set(tags(cell))


def widget_state(notebook: NotebookNode) -> dict[str, Any]:
    return dict(notebook.metadata.get("widgets", {}).get(WIDGET_STATE, {}).get("state", {}))


def keep_widgets(notebook: NotebookNode, state: dict[str, Any]) -> None:
    """Save in the notebook the part of `state` that its outputs show."""
    shown = (o.get("data", {}) for cell in notebook.cells for o in cell.get("outputs", []))
    found = {data[WIDGET_VIEW]["model_id"] for data in shown if WIDGET_VIEW in data} & state.keys()
    parts = {id: set(re.findall(r"IPY_MODEL_(\w+)", json.dumps(m))) for id, m in state.items()}
    links = {id for id, model in state.items() if "Link" in model["model_name"]}
    kept: set[str] = set()
    while found - kept:
        kept |= found
        found = {part for id in kept for part in parts[id] & state.keys()}
        found |= {id for id in links if parts[id] & kept}
    notebook.metadata.pop("widgets", None)
    if kept:
        saved = {id: model for id, model in state.items() if id in kept}
        notebook.metadata.widgets = {
            WIDGET_STATE: dict(state=saved, version_major=2, version_minor=0)
        }


@lru_cache(maxsize=4096)
def digest(source: str | bytes) -> str:
    """Return a digest that ignores comments, docstrings, formatting and the Python version.

    Code that does not parse is digested as text.
    """
    try:
        form = repr(canonical(ast.parse(source)))
    except (SyntaxError, ValueError):
        form = repr(source)
    return hashlib.sha256(form.encode("ascii", "backslashreplace")).hexdigest()[:16]


def cell_digest(cell: NotebookNode) -> str:
    return digest(python_of(cell))


def python_of(cell: NotebookNode) -> str:
    """Return the cell's code, with IPython's magics turned into calls."""
    return _without_magics(cell.source)


@lru_cache(maxsize=4096)
def _without_magics(source: str) -> str:
    return str(TransformerManager().transform_cell(source))


def code_of(notebook: NotebookNode) -> list[tuple[str, str]]:
    """Return the id and digest of each cell that a record depends on, in order."""
    cells = [
        (cell.id, cell_digest(cell))
        for cell in notebook.cells
        if cell.cell_type == "code" and not {"exercise", "injected-parameters"} & set(tags(cell))
    ]
    return [cell for cell in cells if cell[1] != digest("")]


def canonical(node: Any) -> Any:
    """Return the tree as nested lists, without the empty fields that newer Pythons keep adding."""
    if isinstance(node, list):
        return [canonical(item) for item in node if not _is_prose(item)]
    if isinstance(node, ast.Constant):
        return ["Constant", ascii(node.value)]
    if isinstance(node, ast.JoinedStr):
        parts = [part for part in node.values if getattr(part, "value", None) != ""]
        return ["JoinedStr", canonical(parts)]
    if isinstance(node, ast.AST):
        fields = [(name, canonical(value)) for name, value in sorted(ast.iter_fields(node))]
        return [type(node).__name__, [field for field in fields if field[1] not in (None, [])]]
    return node


def _is_prose(node: Any) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant and isinstance(node.value.value, str)
