"""An executed notebook, which is also the format of a record."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from nbformat import NotebookNode

from helpers.chapter.claim_status import MEASURED, STATUSES, release, status_of
from helpers.publish.notebooks import (
    INJECTED,
    code_cells,
    data_of,
    is_forgiven,
    read_notebook,
    tags,
    widget_state,
)
from helpers.publish.project import Project
from helpers.publish.records import format1
from helpers.publish.records.reads import reads_in
from helpers.publish.records.staleness.basis import (
    changed_cell,
    changed_helpers,
    worded_id,
)
from helpers.publish.records.staleness.definitions import Package
from helpers.publish.records.staleness.own_code import (
    OwnFiles,
    changed_files,
    is_own_code,
    unfollowed_files,
)
from helpers.publish.records.staleness.steps import Step, steps_of
from helpers.runtime.errors import InputError
from helpers.runtime.text import some_of

FORMAT = 2
FIELDS = {
    **dict.fromkeys(["case", "status", "problem", "date"], str),
    **dict.fromkeys(["environment", "parameters"], dict),
    "seconds": int | float,
}
CLAIM_FIELDS = {
    **dict.fromkeys(["id", "sentence", "status", "unit", "condition"], str),
    **dict.fromkeys(["needs", "depends_on", "version"], str | None),
    "value": object,
}
MOST_NAMED = 5  # of the things that have changed
CARD = re.compile(rf"claim ([a-z0-9-]+): ({'|'.join(STATUSES)})\n")  # how a claim's card begins


@dataclass(frozen=True)
class Changes:
    """What has changed since a run.

    Attributes:
        cell: Why the run cannot make today's page: the notebook itself has changed.
        helpers: What has changed in `helpers`, and in the author's own files.
        unfollowed: The author's own files that a run too old to list them may have loaded.
    """

    cell: str | None
    helpers: list[str]
    unfollowed: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if self.cell:
            return self.cell
        if self.helpers:
            verb = "have" if len(self.helpers) > 1 else "has"
            return f"{some_of(self.helpers, MOST_NAMED)} {verb} changed"
        if self.unfollowed:
            names = some_of(self.unfollowed, MOST_NAMED)
            return f"it is too old to say whether {names} changed; run it again"
        return ""


@dataclass(frozen=True)
class Run:
    """An executed notebook. `facts` is its `casebook` metadata, which the manual describes."""

    notebook: NotebookNode

    @classmethod
    def read(cls, path: Path) -> Self:
        notebook = read_notebook(path)
        facts = notebook.metadata.get("casebook")
        if not isinstance(facts, dict) or "format" not in facts:
            raise InputError(f"{path}: not written by `casebook run`")
        if facts["format"] not in (1, FORMAT):
            known = f"this release reads 1 and {FORMAT}"
            raise InputError(f"{path}: has format {facts['format']}; {known}")
        if facts["format"] == FORMAT and not _is_basis(facts.get("basis"), notebook):
            raise InputError(f"{path}: its metadata has no valid 'basis'")
        own: dict[str, Any] = (
            {"modules": dict} if facts["format"] == 1 else {"cells_with_data": list}
        )
        own |= {name: dict for name in ("contents", "hidden_parameters") if name in facts}
        for name, kind in (FIELDS | own).items():
            if not isinstance(facts.get(name), kind):
                raise InputError(f"{path}: its metadata has no valid {name!r}")
        if "own_code" in facts and not is_own_code(facts["own_code"]):
            raise InputError(f"{path}: its metadata has no valid 'own_code'")
        packages, gpu = facts["environment"].get("packages", {}), facts["environment"].get("card")
        if not isinstance(packages, dict) or not isinstance(gpu, str | None):
            raise InputError(f"{path}: its metadata has no valid 'environment'")
        for cell in notebook.cells:
            if damage := _damage(cell, passed=facts["status"] == "passed"):
                raise InputError(f"{path}: cell {cell.id} {damage}")
        if loss := next(_losses(notebook), None):
            raise InputError(f"{path}: {loss}; restore the file, or run the case again")
        return cls(notebook)

    @classmethod
    def find(cls, folder: Path, case: str) -> Self | None:
        path = folder / f"{case}.ipynb"
        return cls.read(path) if path.exists() else None

    @property
    def facts(self) -> NotebookNode:
        return self.notebook.metadata.casebook

    @property
    def passed(self) -> bool:
        return bool(self.facts.status == "passed")

    @property
    def has_data(self) -> bool:
        """False for format 1, which holds only outputs."""
        return bool(self.facts.format > 1)

    @property
    def gpu(self) -> str | None:
        """The GPU's name, or None for a run on a CPU."""
        return self.facts.environment.get("card")

    @property
    def claims(self) -> dict[str, Any]:
        return {claim["id"]: claim for cell in self.notebook.cells for claim in claims_in(cell)}

    def tally(self) -> str:
        """Return the claims' counts, such as "12 held, 3 not run"."""
        counts = Counter(map(status_of, self.claims.values()))
        return ", ".join(f"{counts[s]} {s}" for s in STATUSES if counts[s]) or "no claims"

    def unpresentable(self) -> Iterator[tuple[str, str, str]]:
        """Yield the cell, the variable and the reason, for each read of what is not data."""
        for read in reads_in((cell, data_of(cell)) for cell in code_cells(self.notebook)):
            if reason := read.entry.get("left out"):
                yield read.cell, read.name, reason

    def twins(self, steps: list[Step]) -> dict[str, NotebookNode]:
        """Return, for the id of each of today's measuring cells, the cell that did its work."""
        then = {cell.id: cell for cell in self.notebook.cells}
        pairs = zip(steps, self.facts.basis.steps, strict=True)
        return {new.cell: then[old.cell] for new, old in pairs if new.whole and old.whole}

    def data_for(
        self, source: NotebookNode, steps: list[Step]
    ) -> Iterator[tuple[NotebookNode, dict[str, Any]]]:
        """Yield each of today's code cells, with the variables that the run made there."""
        twins, executed = self.twins(steps), list(code_cells(self.notebook))
        for cell in code_cells(source):
            data: dict[str, Any] = {}
            twin = twins.get(cell.id)
            while twin and executed and (twin in executed or INJECTED in tags(executed[0])):
                data |= data_of(executed.pop(0))
            yield cell, data

    def staleness(self, project: Project, case: str) -> str | None:
        """Return what has changed since this run, or None if it is current."""
        return str(self.changes(project, case)) or None

    def changes(self, project: Project, case: str) -> Changes:
        source, own = project.notebook(case), OwnFiles(project)
        if not self.has_data:
            cell = format1.changed_cell(self.notebook, source)
            modules = format1.changed_modules(self.facts.modules, project.package)
            return Changes(cell, modules, unfollowed_files(own, self.notebook, source))
        package = Package(project.package)
        steps = steps_of(source, package)
        if cell := changed_cell(self.facts.basis, steps, source) or self._unkept(source, steps):
            return Changes(cell, [])
        helpers = list(map(worded_id, changed_helpers(self.facts.basis, steps, package)))
        if "own_code" not in self.facts:
            return Changes(None, helpers, unfollowed_files(own, self.notebook, source))
        return Changes(None, changed_files(own, self.facts.own_code, source, steps) + helpers)

    def _unkept(self, source: NotebookNode, steps: list[Step]) -> str | None:
        """Return what one of today's present cells reads and only a new run can give it."""
        for read in reads_in(self.data_for(source, steps)):
            if missing := read.missing():
                return f"cell {read.cell} now reads {missing}, which was not kept; run it again"
        return None


def contents_of(notebook: NotebookNode) -> dict[str, str]:
    """Return what each cell holds, and the widgets, so that a reader can notice a loss."""
    contents = {f"cell {cell.id}": ", ".join(_held_by(cell)) for cell in code_cells(notebook)}
    return contents | {"the notebook": ", ".join("a widget" for _ in widget_state(notebook))}


def claims_in(cell: NotebookNode) -> list[Any]:
    outputs = filter(is_claim, cell.get("outputs", []))
    return [output["metadata"]["casebook"]["claim"] for output in outputs]


def is_claim(output: NotebookNode) -> bool:
    return "claim" in output.get("metadata", {}).get("casebook", {})


def _held_by(cell: NotebookNode) -> list[str]:
    """Return a name for each thing in a cell. A stream counts once, as editors join its parts."""
    held = [f"the claim {claim['id']}" for claim in claims_in(cell)]
    held += [f"the variable {name}" for name in data_of(cell)]
    held += [f"{kind} output" for output in cell.outputs for kind in output.get("data", {})]
    streams = {output.name for output in cell.outputs if output.get("text")}
    return held + [f"its {name}" for name in sorted(streams)]


def _losses(notebook: NotebookNode) -> Iterator[str]:
    """Yield what the file no longer has. An older one lists no contents, but leaves traces."""
    facts, cells = notebook.metadata.casebook, {cell.id: cell for cell in code_cells(notebook)}
    for id in facts.get("cells_with_data", []):
        if id not in cells or not data_of(cells[id]):
            yield f"cell {id} has lost its data, which was in its metadata"
    now = contents_of(notebook)
    for holder, held in facts.get("contents", {}).items():
        if holder not in now:
            yield f"{holder} is missing"
        elif held:
            lost = Counter(str(held).split(", ")) - Counter(now[holder].split(", "))
            yield from (f"{holder} has lost {thing}" for thing in lost)
    if "contents" in facts:
        return
    for cell in cells.values():
        texts = [output.get("data", {}).get("text/plain", "") for output in cell.outputs]
        ids = [card[1] for card in map(CARD.match, texts) if card]
        if facts.status == "passed":
            ids += [id for id in _claims_made_by(cell) if id]
        kept = {claim["id"] for claim in claims_in(cell)}
        yield from (f"cell {cell.id} has lost the claim {id}" for id in ids if id not in kept)


def _is_basis(basis: Any, notebook: NotebookNode) -> bool:
    try:
        entries = [*basis["steps"], *basis["helpers"].values()]
        ids = {cell.id for cell in notebook.cells}
        return (
            isinstance(basis.get("altering", {}), dict)
            and all(step["cell"] in ids and "whole" in step for step in basis["steps"])
            and all(
                isinstance(entry["code"], str)
                and all(
                    isinstance(id, str)
                    for id in [*entry["uses"].values(), *entry.get("members", [])]
                )
                for entry in entries
            )
        )
    except (KeyError, TypeError, AttributeError):
        return False


def _damage(cell: NotebookNode, passed: bool) -> str:
    """Return what has happened to this cell since the runner wrote it. Empty if nothing shows."""
    try:
        claims = claims_in(cell)
    except TypeError:
        return "has a damaged claim"
    try:
        entries = [entry for entry in data_of(cell).values() if entry is not None]
        if not all(
            entry.keys() in ({"value"}, {"value", "parts"}, {"left out"}) for entry in entries
        ):
            return "has damaged data"
        if not all(isinstance(part, list) for entry in entries for part in entry.get("parts", [])):
            return "has damaged data"
    except (ValueError, TypeError, AttributeError):
        return "has damaged data"
    for claim in claims:
        for name, kind in CLAIM_FIELDS.items():
            valid = isinstance(claim, dict) and name in claim and isinstance(claim[name], kind)
            if not valid or (name == "status" and claim[name] not in MEASURED):
                return f"has a damaged claim, with no valid {name!r}"
        if claim.get("mended_in") is not None and not release(claim["mended_in"]):
            return "has a damaged claim, with no valid 'mended_in'"
    if passed and cell.cell_type == "code" and cell.source.strip():
        lost_claims = not cell.outputs and _claims_made_by(cell)
        if cell.execution_count is None or lost_claims:
            return "has had its outputs cleared, perhaps by nbstripout or an editor"
    return ""


def _claims_made_by(cell: NotebookNode) -> list[str]:
    """Return the id of each claim that a cell must have shown, or "" where it is computed."""
    try:
        statements = ast.parse(cell.source).body
    except SyntaxError:  # it has magics, which may capture what it shows
        return []
    ids = []
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call(ast.Name("claim"), [ast.Constant(str(id)), *_])):
                ids.append(id)
            case ast.Expr(ast.Call(ast.Name("claim"))):
                ids.append("")
    return [] if is_forgiven(cell) else ids
