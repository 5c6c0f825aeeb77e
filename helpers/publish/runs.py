"""An executed notebook, which is also the format of a record."""

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nbformat import NotebookNode

from helpers.claim_status import MEASURED, STATUSES, release, status_of
from helpers.errors import InputError
from helpers.publish.cells import code_cells, inputs_of, presents, statements_of
from helpers.publish.fingerprint import code_of, module_digests
from helpers.publish.observer import data_of
from helpers.publish.project import Project, read_notebook
from helpers.publish.staleness.basis import changed_cell, changed_helpers, difference, worded_id
from helpers.publish.staleness.definitions import Package
from helpers.publish.staleness.measured_code import steps_of
from helpers.publish.staleness.syntax import bound_by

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
MOST_NAMED = 5


@dataclass(frozen=True)
class Changes:
    """What has changed since a run: in the notebook's own measuring code, and in `helpers`."""

    cell: str | None
    helpers: list[str]

    def __str__(self) -> str:
        if self.cell or not self.helpers:
            return self.cell or ""
        names, more = self.helpers[:MOST_NAMED], len(self.helpers) - MOST_NAMED
        *others, last = [*names, f"{more} more"] if more > 0 else names
        return f"{', '.join(others)} and {last} have changed" if others else f"{last} has changed"


@dataclass(frozen=True)
class Run:
    """`facts` is the notebook's `casebook` metadata; the manual describes its fields."""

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
        own = {"modules": dict} if facts["format"] == 1 else {"cells_with_data": list}
        for field, kind in (FIELDS | own).items():
            if not isinstance(facts.get(field), kind):
                raise InputError(f"{path}: its metadata has no valid {field!r}")
        packages, card = facts["environment"].get("packages", {}), facts["environment"].get("card")
        if not isinstance(packages, dict) or not isinstance(card, str | None):
            raise InputError(f"{path}: its metadata has no valid 'environment'")
        for cell in notebook.cells:
            if cell.id in facts.get("cells_with_data", []) and "casebook" not in cell.metadata:
                raise InputError(
                    f"{path}: cell {cell.id} has lost its data, which was in its metadata"
                )
            if damage := _damage(cell, passed=facts["status"] == "passed"):
                raise InputError(f"{path}: cell {cell.id} {damage}")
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
    def card(self) -> str | None:
        """The GPU's name, or None for a run on a CPU."""
        return self.facts.environment.get("card")

    @property
    def claims(self) -> dict[str, Any]:
        return {claim["id"]: claim for cell in self.notebook.cells for claim in claims_in(cell)}

    def tally(self) -> str:
        """Such as "12 held, 3 not run"."""
        counts = Counter(map(status_of, self.claims.values()))
        return ", ".join(f"{counts[s]} {s}" for s in STATUSES if counts[s]) or "no claims"

    def unpresentable(self) -> Iterator[tuple[str, str, str]]:
        """Each present cell that reads a variable which is not data, with its name and why."""
        data: dict[str, Any] = {}
        for cell in code_cells(self.notebook):
            data |= data_of(cell)
            if presents(cell):
                for name in sorted(inputs_of(cell)):
                    if reason := (data.get(name) or {}).get("left out"):
                        yield cell.id, name, reason
                data |= dict.fromkeys(bound_by(statements_of(cell)))

    def staleness(self, project: Project, case: str) -> str | None:
        """What has changed since this run, or None if it is current."""
        return str(self.changes(project, case)) or None

    def changes(self, project: Project, case: str) -> Changes:
        source = project.notebook(case)
        if not self.has_data:
            now = module_digests(project.package)
            modules = [name for name, code in self.facts.modules.items() if now.get(name) != code]
            return Changes(difference(code_of(self.notebook), code_of(source)), modules)
        package = Package(project.package)
        steps = steps_of(source, package)
        if cell := changed_cell(self.facts.basis, steps):
            return Changes(cell, [])
        return Changes(
            None, list(map(worded_id, changed_helpers(self.facts.basis, steps, package)))
        )


def claims_in(cell: NotebookNode) -> list[Any]:
    outputs = filter(is_claim, cell.get("outputs", []))
    return [output["metadata"]["casebook"]["claim"] for output in outputs]


def is_claim(output: NotebookNode) -> bool:
    return "claim" in output.get("metadata", {}).get("casebook", {})


def _is_basis(basis: Any, notebook: NotebookNode) -> bool:
    try:
        entries = [*basis["steps"], *basis["helpers"].values()]
        ids = {cell.id for cell in notebook.cells}
        return all(step["cell"] in ids and "whole" in step for step in basis["steps"]) and all(
            isinstance(entry["code"], str)
            and all(
                isinstance(id, str) for id in [*entry["uses"].values(), *entry.get("members", [])]
            )
            for entry in entries
        )
    except (KeyError, TypeError, AttributeError):
        return False


def _damage(cell: NotebookNode, passed: bool) -> str:
    """What has happened to this cell since the runner wrote it. Empty if nothing shows."""
    try:
        claims = claims_in(cell)
    except TypeError:
        return "has a damaged claim"
    try:
        entries = [entry for entry in data_of(cell).values() if entry is not None]
        if not all(entry.keys() in ({"value"}, {"left out"}) for entry in entries):
            return "has damaged data"
    except (ValueError, TypeError, AttributeError):
        return "has damaged data"
    for claim in claims:
        for field, kind in CLAIM_FIELDS.items():
            valid = isinstance(claim, dict) and field in claim and isinstance(claim[field], kind)
            if not valid or (field == "status" and claim[field] not in MEASURED):
                return f"has a damaged claim, with no valid {field!r}"
        if claim.get("mended_in") is not None and not release(claim["mended_in"]):
            return "has a damaged claim, with no valid 'mended_in'"
    if passed and cell.cell_type == "code" and cell.source.strip():
        lost_claims = not cell.outputs and _makes_a_claim(cell)
        if cell.execution_count is None or lost_claims:
            return "has had its outputs cleared, perhaps by nbstripout or an editor"
    return ""


def _makes_a_claim(cell: NotebookNode) -> bool:
    """Whether running the cell to its end must have shown a claim."""
    try:
        statements = ast.parse(cell.source).body
    except SyntaxError:  # it has magics, which may capture what it shows
        return False
    return any(ast.unparse(statement).startswith("claim(") for statement in statements)
