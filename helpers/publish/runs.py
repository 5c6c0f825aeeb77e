"""An executed notebook, which is also the format of a record."""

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
        order = ("held", "not reproduced", "not run", "failed")
        return ", ".join(f"{counts[s]} {s}" for s in order if counts[s]) or "no claims"

    def staleness(self, project: Project, case: str) -> str | None:
        """What has changed since this run, or None if it is current."""
        then, now = code_of(self.notebook), code_of(project.notebook(case))
        if then != now:
            changed = [id for id, code in now + then if (id, code) not in set(then) & set(now)]
            return f"cell {changed[0]} has changed" if changed else "the cells are in another order"
        modules = module_digests(project.package)
        for name, digest in self.facts.modules.items():
            if modules.get(name) != digest:
                return f"{name} has changed"
        return None


def claims_in(cell: NotebookNode) -> list[Any]:
    stored = (output.get("metadata", {}).get("casebook", {}) for output in cell.get("outputs", []))
    return [entry["claim"] for entry in stored if "claim" in entry]
