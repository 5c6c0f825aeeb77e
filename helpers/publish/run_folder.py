"""A folder of runs, in which a run that does not pass never destroys one that did.

    CASE.ipynb               the latest run that ended, however it ended
    last-passed/CASE.ipynb   the run that passed before it, until the case passes again
    CASE.unfinished/         where a run is written; it stays behind if the command is killed

Files only ever move by renaming, so a kill or a full disk at any moment loses no passed run.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from helpers.publish.project import read_notebook
from helpers.publish.runs import Run
from helpers.runtime.errors import InputError

LAST_PASSED, UNFINISHED = "last-passed", ".unfinished"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def latest(self, case: str) -> Path:
        return self.path / f"{case}.ipynb"

    def last_passed(self, case: str) -> Path:
        return self.path / LAST_PASSED / f"{case}.ipynb"

    def unfinished(self) -> list[str]:
        """Return the cases whose newest run was killed, or is still going."""
        return sorted(path.stem for path in self.path.glob(f"*{UNFINISHED}"))

    def add(self, case: str, run_into: Callable[[Path], Run]) -> Run:
        """Call `run_into(folder)`, which writes `folder/CASE.ipynb`, and make that the latest."""
        work = self.path / f"{case}{UNFINISHED}"
        work.mkdir(parents=True, exist_ok=True)
        run = run_into(work)
        new, latest, kept = work / f"{case}.ipynb", self.latest(case), self.last_passed(case)
        if latest.exists():
            shutil.copymode(latest, new)
        if not run.passed and _says_passed(latest):
            kept.parent.mkdir(exist_ok=True)
            latest.replace(kept)
        new.replace(latest)
        if run.passed:
            kept.unlink(missing_ok=True)
        shutil.rmtree(work)
        return run


def _says_passed(path: Path) -> bool:
    """Return whether a file is a passed run, even in a format that this release cannot read."""
    try:
        facts = read_notebook(path).metadata.get("casebook")
    except InputError:
        return False
    return isinstance(facts, dict) and facts.get("status") == "passed"
