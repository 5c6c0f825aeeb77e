"""Digests of whole cells and modules, which is how a record of format 1 knows its code.

They ignore comments, docstrings, formatting and the Python version.
"""

import ast
import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager
from nbformat import NotebookNode

from helpers.aliases import EMPTIED, released_name
from helpers.publish.project import tags

WATCHED = ("kernels", "references", "checkpoints")


@lru_cache(maxsize=4096)
def digest(source: str | bytes) -> str:
    """Code that does not parse is digested as text."""
    try:
        form = repr(canonical(ast.parse(source)))
    except (SyntaxError, ValueError):
        form = repr(source)
    return hashlib.sha256(form.encode("ascii", "backslashreplace")).hexdigest()[:16]


def cell_digest(cell: NotebookNode) -> str:
    return digest(python_of(cell))


def python_of(cell: NotebookNode) -> str:
    """The cell's code, with IPython's magics turned into calls."""
    return _without_magics(cell.source)


@lru_cache(maxsize=4096)
def _without_magics(source: str) -> str:
    return str(TransformerManager().transform_cell(source))


def code_of(notebook: NotebookNode) -> list[tuple[str, str]]:
    """The id and digest of each cell that a record depends on, in order."""
    cells = [
        (cell.id, cell_digest(cell))
        for cell in notebook.cells
        if cell.cell_type == "code" and not {"exercise", "injected-parameters"} & set(tags(cell))
    ]
    return [cell for cell in cells if cell[1] != digest("")]


def module_digests(package: Path) -> dict[str, str]:
    """The digest of each watched module, by the name that it was released under."""
    digests = dict.fromkeys(EMPTIED, digest(""))
    for path in sorted(package.rglob("[!.]*.py")):
        name = ".".join(("helpers", *path.relative_to(package).with_suffix("").parts))
        name = released_name(name.removesuffix(".__init__"))
        if name.partition(".")[2].partition(".")[0] in WATCHED:
            digests[name] = digest(path.read_bytes())
    return digests


def canonical(node: Any) -> Any:
    """The tree as nested lists, without the empty fields that newer Pythons keep adding."""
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
