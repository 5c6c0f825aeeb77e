"""Follow a run from outside its kernel: the functions, variables and files of each cell."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbformat import NotebookNode

from helpers.publish.notebooks import (
    code_cells,
    measures,
    names_in,
    presents,
    statements_of,
)
from helpers.publish.records.reads import UNREAD, reads_in
from helpers.publish.records.record_data import Access, prune
from helpers.publish.records.staleness import file_watch
from helpers.publish.records.staleness.own_code import OwnFiles
from helpers.publish.records.staleness.syntax import altered_by, bound_by, imports_in
from helpers.publish.run.credentials import Credentials
from helpers.publish.run.kernel_hooks import SHOWN, VARIABLES
from helpers.runtime import usage

SECRET = "it seems to hold a password or an access token"


class Seen(NamedTuple):
    """One cell's functions in `helpers`, the variables it changed, and all variables after it.

    `logged` is how many bytes the log of loaded files had by then.
    """

    used: set[str]
    changed: set[str]
    variables: dict[str, Any]
    logged: int


class Observer:
    """A run's observer. Call `reach` before each cell, and once more with None after the last."""

    def __init__(self, source: NotebookNode, folder: Path) -> None:
        self.folder = folder
        self.seen: dict[str, Seen] = {}
        self.credentials: set[str] = set()  # from the kernel's environment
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
            now = {"variables": before, "credentials": []}
        self.credentials.update(now["credentials"])
        self._variables = {
            n: entry for n, entry in now["variables"].items() if not self._is_import(n)
        }
        names = before.keys() | self._variables.keys()
        changed = {name for name in names if before.get(name) != self._variables.get(name)}
        if self._cell is not None:
            logged = (self.folder / file_watch.LOG).stat().st_size
            self.seen[self._cell] = Seen(used, changed, self._variables, logged)
        self._cell = cell

    def used_by(self, cells: list[NotebookNode]) -> set[str]:
        return {name for cell in cells if cell.id in self.seen for name in self.seen[cell.id].used}

    def altered_unseen(self, cell: NotebookNode) -> set[str]:
        """Return the variables that a cell changed, though its statements do not say so."""
        code = statements_of(cell)
        changed = self.seen[cell.id].changed if cell.id in self.seen else set()
        return changed - bound_by(code) - altered_by(code)

    def store_data(
        self, notebook: NotebookNode, credentials: Credentials, hidden: Collection[str]
    ) -> None:
        """Give each measuring cell its variables, with only the values that present cells read.

        A deleted variable is None. Those named in `hidden` are credentials, whatever they hold.
        """
        cells = list(self._with_variables(notebook))
        accesses: dict[tuple[str, str], set[Access]] = defaultdict(set)
        for read in reads_in(cells):
            accesses[read.origin, read.name] |= read.accesses
        for cell, data in cells:
            stored = {}
            for name, entry in data.items():
                kept = entry and _only_read(entry, accesses[cell.id, name])
                has_value = kept and "value" in kept
                if has_value and (
                    name in hidden or credentials.are_in_variable(name, kept["value"])
                ):
                    kept = {"left out": SECRET}
                # As text, since a notebook's JSON would give each number a line of its own.
                stored[name] = json.dumps(kept)
            cell.metadata.pop("casebook", None)
            if stored:
                cell.metadata.casebook = {"data": stored}

    def _with_variables(
        self, notebook: NotebookNode
    ) -> Iterator[tuple[NotebookNode, dict[str, Any]]]:
        """Yield each code cell, with the variables that it made if it measures."""
        overwritten: set[str] = set()  # by a cell whose values the record does not keep
        for cell in code_cells(notebook):
            seen, data = self.seen.get(cell.id), {}
            if seen and measures(cell):
                names = seen.changed | (overwritten & bound_by(statements_of(cell)))
                overwritten -= names
                data = {name: seen.variables.get(name) for name in sorted(names)}
            elif seen:
                overwritten |= seen.changed | bound_by(statements_of(cell))
            yield cell, data

    def _is_import(self, name: str) -> bool:
        by_star = self._stars and name not in self._assigned
        return name in self._imported or by_star

    def _take(self, name: str) -> str:
        path = self.folder / name
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        path.unlink(missing_ok=True)
        return text


def _only_read(entry: dict[str, Any], accesses: set[Access]) -> dict[str, Any]:
    """Return the kernel's entry for a variable, without whatever no present cell reads."""
    if "left out" in entry:
        return entry
    if not accesses or "value" not in entry:
        return {"left out": UNREAD}
    value, parts = prune(entry["value"], accesses)
    return {"value": value} if parts == [()] else {"value": value, "parts": parts}


class Loaded(NamedTuple):
    """What a run loaded from its project.

    Attributes:
        files: Each of the author's own files, by name, and where its content as loaded is.
        generated: The files that the run wrote before it loaded them.
        unwatched: An id for each module of `helpers` that ran without reporting its functions.
    """

    files: dict[str, Path]
    generated: set[str]
    unwatched: set[str]


def watch_files(own: OwnFiles, folder: Path) -> None:
    """Make every Python with this folder on its `PYTHONPATH` log there what it loads."""
    settings = {"root": str(own.root), "package": str(own.package)}
    (folder / file_watch.SETTINGS).write_text(json.dumps(settings), encoding="utf-8")
    (folder / file_watch.LOG).touch()
    shutil.copyfile(file_watch.__file__, folder / "sitecustomize.py")


def loaded_files(own: OwnFiles, folder: Path, size: int | None) -> Loaded:
    """Return what the first `size` bytes of the log in a run's folder show."""
    first: dict[str, str] = {}  # whether each file was first loaded, or first written
    loaded, unmarked = set(), set()
    for line in (folder / file_watch.LOG).read_bytes()[:size].split(b"\n")[:-1]:
        kind, detail = json.loads(line)
        if kind == file_watch.UNMARKED:
            unmarked.add(own.package / detail)
        elif kind == file_watch.COMMAND:
            paths = _run_by(own, **detail)
            if not detail["watched"]:
                unmarked |= paths
            for name in own.names_of(paths):
                first.setdefault(name, file_watch.LOADED)
                loaded.add(name)
        else:
            first.setdefault(detail, kind)
            if kind == file_watch.LOADED:
                loaded.add(detail)
    generated = {name for name in loaded if first[name] == file_watch.WRITTEN}
    files = {}
    for name in loaded - generated:
        if (own.root / name).is_file():  # or else it was the run's own scratch
            copy = folder / file_watch.COPIES / name
            files[name] = copy if copy.is_file() else own.root / name
    inside = [path for path in unmarked if path.is_relative_to(own.package)]
    modules = [path.relative_to(own.package).with_suffix("").parts for path in inside]
    names = [".".join(("helpers", *parts)).removesuffix(".__init__") for parts in modules]
    return Loaded(files, generated, {f"{name}:{usage.WHOLE}" for name in names})


def _run_by(own: OwnFiles, words: list[str], folder: str, watched: bool) -> set[Path]:
    """Return the files that a command may run without logging them: it may be no Python at all."""
    named = [words[0], *(word for word in words if word.endswith(file_watch.SUFFIXES))]
    paths = {Path(os.path.abspath(os.path.join(folder, word))) for word in named}
    paths |= own.named_in(" ".join(words), Path(folder))
    unlogged = [path for path in paths if not (watched and path.suffix == ".py")]
    return paths | own.with_their_imports(unlogged)
