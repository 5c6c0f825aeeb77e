"""An executed notebook, which is also the format of a record."""

import ast
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nbformat import NotebookNode

from helpers.errors import InputError
from helpers.publish.fingerprint import code_of, module_digests
from helpers.publish.project import Project, read_notebook

FORMAT = 1
FIELDS = {
    **dict.fromkeys(["case", "status", "problem", "date"], str),
    **dict.fromkeys(["environment", "parameters", "modules"], dict),
    "seconds": int | float,
}
CLAIM_FIELDS = {
    **dict.fromkeys(["id", "sentence", "status", "unit", "condition"], str),
    **dict.fromkeys(["needs", "depends_on", "version"], str | None),
    "value": object,
}
STATUSES = ("held", "not reproduced", "not run", "failed")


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
        if facts["format"] != FORMAT:
            raise InputError(f"{path}: has format {facts['format']}; this release reads {FORMAT}")
        for field, kind in FIELDS.items():
            if not isinstance(facts.get(field), kind):
                raise InputError(f"{path}: its metadata has no valid {field!r}")
        packages, card = facts["environment"].get("packages", {}), facts["environment"].get("card")
        if not isinstance(packages, dict) or not isinstance(card, str | None):
            raise InputError(f"{path}: its metadata has no valid 'environment'")
        for cell in notebook.cells:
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
    def card(self) -> str | None:
        """The GPU's name, or None for a run on a CPU."""
        return self.facts.environment.get("card")

    @property
    def claims(self) -> dict[str, Any]:
        return {claim["id"]: claim for cell in self.notebook.cells for claim in claims_in(cell)}

    def tally(self) -> str:
        """Such as "12 held, 3 not run"."""
        counts = Counter(claim["status"] for claim in self.claims.values())
        return ", ".join(f"{counts[s]} {s}" for s in STATUSES if counts[s]) or "no claims"

    def staleness(self, project: Project, case: str) -> str | None:
        """What has changed since this run, or None if it is current."""
        then, now = code_of(self.notebook), code_of(project.notebook(case))
        old, new = ([code for _, code in cells] for cells in (then, now))
        if old != new:  # ids do not count, as some editors replace them
            changed = [id for id, code in now + then if old.count(code) != new.count(code)]
            return f"cell {changed[0]} has changed" if changed else "the cells are in another order"
        modules = module_digests(project.package)
        for name, digest in self.facts.modules.items():
            if modules.get(name) != digest:
                return f"{name} has changed"
        return None


def claims_in(cell: NotebookNode) -> list[Any]:
    stored = (output.get("metadata", {}).get("casebook", {}) for output in cell.get("outputs", []))
    return [entry["claim"] for entry in stored if "claim" in entry]


def _damage(cell: NotebookNode, passed: bool) -> str:
    """What has happened to this cell since the runner wrote it. Empty if nothing shows."""
    try:
        claims = claims_in(cell)
    except TypeError:
        return "has a damaged claim"
    for claim in claims:
        for field, kind in CLAIM_FIELDS.items():
            valid = isinstance(claim, dict) and field in claim and isinstance(claim[field], kind)
            if not valid or (field == "status" and claim[field] not in STATUSES):
                return f"has a damaged claim, with no valid {field!r}"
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
