"""Follow a run from outside its kernel: what each cell used, and which variables it changed."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from nbformat import NotebookNode

from helpers import usage
from helpers.publish.cells import code_cells, measures, names_in, presents, statements_of
from helpers.publish.kernel_hooks import SHOWN, VARIABLES
from helpers.publish.staleness.syntax import bound_by, imports_in


class Seen(NamedTuple):
    """One cell's functions in `helpers`, the variables it changed, and all variables after it."""

    used: set[str]
    changed: set[str]
    variables: dict[str, Any]


class Observer:
    """Call `reach` before each cell, and once more with None after the last."""

    def __init__(self, source: NotebookNode, folder: Path) -> None:
        self.folder = folder
        self.seen: dict[str, Seen] = {}
        self._cell: str | None = None
        self._variables: dict[str, Any] = {}
        self._shown = {n for cell in source.cells if presents(cell) for n in names_in(cell)}
        code = [statement for cell in code_cells(source) for statement in statements_of(cell)]
        self._assigned = bound_by(code)
        self._imported = imports_in(code).keys() - self._assigned
        self._stars = any(name.endswith("*") for name in self._imported)
        (folder / SHOWN).write_text(json.dumps(sorted(self._shown)), encoding="utf-8")

    def reach(self, cell: str | None) -> None:
        used, before = set(self._take(usage.LOG).split()), self._variables
        try:
            now = json.loads(self._take(VARIABLES))
        except ValueError:  # the kernel was killed
            now = before
        self._variables = {name: entry for name, entry in now.items() if not self._is_import(name)}
        names = before.keys() | self._variables.keys()
        changed = {name for name in names if before.get(name) != self._variables.get(name)}
        if self._cell is not None:
            self.seen[self._cell] = Seen(used, changed, self._variables)
        self._cell = cell

    def used_by(self, cells: list[NotebookNode]) -> set[str]:
        return {name for cell in cells if cell.id in self.seen for name in self.seen[cell.id].used}

    def store_data(self, notebook: NotebookNode) -> None:
        """Give each measuring cell the variables that it made. A deleted one is None."""
        overwritten: set[str] = set()  # by a cell whose values the record does not keep
        for cell in code_cells(notebook):
            cell.metadata.pop("casebook", None)
            if seen := self.seen.get(cell.id):
                if not measures(cell):
                    overwritten |= seen.changed | bound_by(statements_of(cell))
                elif made := seen.changed | (overwritten & bound_by(statements_of(cell))):
                    overwritten -= made
                    data = {name: seen.variables.get(name) for name in sorted(made)}
                    # As text, since a notebook's JSON would give each number a line of its own.
                    cell.metadata.casebook = {"data": {n: json.dumps(e) for n, e in data.items()}}

    def _is_import(self, name: str) -> bool:
        by_star = self._stars and name not in self._assigned
        return name in self._imported or by_star

    def _take(self, name: str) -> str:
        path = self.folder / name
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        path.unlink(missing_ok=True)
        return text


def data_of(cell: NotebookNode) -> dict[str, Any]:
    """What `store_data` gave a cell."""
    stored = cell.metadata.get("casebook", {}).get("data", {})
    return {name: json.loads(text) for name, text in stored.items()}
