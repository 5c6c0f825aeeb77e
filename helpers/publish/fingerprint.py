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

from helpers.publish.project import tags

WATCHED = ("kernels", "references", "checkpoints")
EMPTIED = ("helpers.kernels", "helpers.references")  # packages whose modules have all moved
# For each module that has moved, the name that format 1 knows it by.
NAMES_IN_FORMAT_1 = {
    "checkpoints.tensor_commands": "checkpoints.commands",
    "systems.mamba2.megatron": "checkpoints.megatron",
    "systems.mamba2.mixer_weights": "checkpoints.mixer",
    "systems.deepseek_v4.samples": "checkpoints.v4_samples",
    "systems.eagle3.diagonals": "kernels.diagonals",
    "systems.eagle3.attention": "kernels.eagle3",
    "systems.deepseek_v4.fp8": "kernels.fp8",
    "systems.mamba2.long_scan": "kernels.long_scan",
    "systems.mamba2.decoder": "kernels.mamba_decode",
    "systems.deepseek_v4.o_projection": "kernels.o_projection",
    "systems.mamba2.packing": "kernels.packing",
    "systems.eagle3.rope": "kernels.rope",
    "systems.deepseek_v4.w4a16": "kernels.w4a16",
    "systems.deepseek_v4.w4a4": "kernels.w4a4",
    "systems.deepseek_v4.attention_oracle": "references.deepseek_v4",
    "systems.eagle3.dense_oracle": "references.eagle3",
    "systems.flash_decode.emulated_graph": "references.graph",
    "systems.mamba2.layer_oracle": "references.mamba2",
    "systems.mamba2.model_oracle": "references.mamba2_lm",
    "systems.flash_decode.split_kv": "references.split_kv",
}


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
        name = _name_in_format_1(name.removesuffix(".__init__"))
        if name.partition(".")[2].partition(".")[0] in WATCHED:
            digests[name] = digest(path.read_bytes())
    return digests


def _name_in_format_1(module: str) -> str:
    for now, then in NAMES_IN_FORMAT_1.items():
        if f"{module}.".startswith(f"helpers.{now}."):
            return module.replace(now, then, 1)
    return module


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
