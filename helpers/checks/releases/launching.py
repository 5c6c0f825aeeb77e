"""Run a command under an installed release, and tell its result from a failure to import."""

import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import all_suffixes
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from helpers.checks.releases import child_startup
from helpers.checks.releases.installing import SHEBANG, Release, find_distribution
from helpers.checks.releases.storage import (
    check_exit_for_disk_full,
    check_free_space,
    temporary_folder,
)
from helpers.numerics.report import jsonable
from helpers.runtime import usage
from helpers.runtime.process import Ended, run_captured

STRAYS = {"test", "tests", "docs", "examples", "benchmarks", "scripts"}  # shipped by mistake
MAX_HIDDEN = 4
NOT_STARTED = 127
COMMAND_WRITES_TO = "the working directory, TMPDIR and wherever else it writes"


@dataclass(frozen=True)
class Launch:
    ended: Ended
    imported: bool  # whether any process imported the release
    reachable: bool  # whether any Python had it on its path, or it has a program that needs none
    hidden: tuple[str, ...]  # modules that were made to look absent
    failures: list[dict[str, Any]]  # each of the release's modules that failed to import

    @property
    def fatal(self) -> dict[str, Any] | None:
        """The failed import that the command asked for, or that its output shows, if it failed."""
        output = self.ended.stdout + self.ended.stderr
        fatal = [one for one in self.failures if one["direct"] or one["error"] in output]
        return fatal[-1] if fatal and self.ended.status else None


def launch(
    release: Release,
    command: Sequence[str],
    *,
    without: Collection[str] = (),
    timeout: float | None = None,
    variables: Mapping[str, str] | None = None,
    homes: Mapping[str, Path] | None = None,
) -> Launch:
    """Run a command under a release.

    If an installed package that the release does not require breaks its import, the command runs
    again with that package hidden. `homes` gives the folder from which another module must come.
    """
    homes = {**(homes or {}), **dict.fromkeys(modules_of(release), release.folder)}

    def attempt(hidden: tuple[str, ...]) -> Launch:
        return _attempt(release, command, hidden, timeout, variables or {}, homes)

    first = latest = attempt(tuple(without))
    for _ in range(MAX_HIDDEN):
        package = _broken_optional_package(release, latest)
        if package is None:
            break
        latest = attempt((*latest.hidden, package))
    output = latest.ended.stdout + latest.ended.stderr
    was_needed = latest.ended.status and re.search("ImportError|ModuleNotFoundError", output)
    return first if was_needed or latest.fatal else latest


def modules_of(release: Release) -> list[str]:
    """Return its import names. One in a shared namespace is dotted, as in google.protobuf."""
    return [name for name in _modules_in(release.folder) if name.partition(".")[0] not in STRAYS]


def _modules_in(folder: Path) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        name = path.name.partition(".")[0]
        if not name.isidentifier() or name in ("bin", "__pycache__"):
            continue
        if path.is_file():
            if path.name.removeprefix(name) in all_suffixes():
                yield name
        elif path.name == name and any(path.glob("__init__.*")):
            yield name
        elif path.name == name:
            yield from (f"{name}.{inner}" for inner in _modules_in(path))


def _attempt(
    release: Release,
    command: Sequence[str],
    hidden: tuple[str, ...],
    timeout: float | None,
    variables: Mapping[str, str],
    homes: Mapping[str, Path],
) -> Launch:
    with temporary_folder("casebook-release-") as scratch:
        settings = {
            "folders": release.folders,
            "homes": {name: home.joinpath(*name.split(".")[:-1]) for name, home in homes.items()},
            "hidden": [*hidden, *_stale_modules(release)],
        }
        (scratch / "settings.json").write_text(json.dumps(jsonable(settings)))
        usage.note(f"{child_startup.__name__}:{usage.WHOLE}")
        shutil.copyfile(child_startup.__file__, scratch / "sitecustomize.py")
        (log := scratch / "notes").touch()
        programs = [*(folder / "bin" for folder in release.folders), Path(sys.executable).parent]
        paths = {
            "PYTHONPATH": _prepended("PYTHONPATH", [scratch, *release.folders]),
            "PATH": _prepended("PATH", programs),
        }
        try:
            ended = run_captured(command, {**os.environ, **variables, **paths}, timeout)
        except OSError as error:
            if error.filename is None:  # this machine could start no process at all
                raise
            ended = _not_started(command[0], error)
        check_exit_for_disk_full("the command", ended, COMMAND_WRITES_TO)
        if ended.status != 0:
            check_free_space(Path.cwd())
        lines = log.read_text().split("\n")[:-1]
    notes = list(map(json.loads, lines))
    stdout, stderr = (t.replace(str(scratch), "<startup>") for t in (ended.stdout, ended.stderr))
    return Launch(
        Ended(ended.status, stdout, stderr),
        imported=any("imported" in one for one in notes),
        reachable=bool(notes) or _has_own_program(release),
        hidden=hidden,
        failures=[one for one in notes if "failed" in one],
    )


def _has_own_program(release: Release) -> bool:
    """Return whether the release has a program that is not a Python script, as ruff has."""
    for program in filter(Path.is_file, release.folder.glob("bin/*")):
        with program.open("rb") as file:
            if file.read(len(SHEBANG)) != SHEBANG:
                return True
    return False


def _not_started(program: str, error: OSError) -> Ended:
    """Return the failure as a shell would. The program may be one that only other releases have."""
    words = f"cannot run {program!r}: {error.strerror}"
    if " " in program:
        words += "; give the command as separate words, or to `sh -c`"
    elif program.endswith(".py"):
        words += "; put `python` before it"
    return Ended(NOT_STARTED, "", words)


def _prepended(variable: str, folders: Sequence[Path | str]) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def _stale_modules(release: Release) -> set[str]:
    """Return the top-level modules that the installed copy has and this release has not."""
    installed = find_distribution(release.package, sys.path)
    record = (installed and installed.read_text("RECORD")) or ""
    names = {a or b for a, b in re.findall(r"^(?:(\w+)/__init__|(\w+))\.py,", record, re.M)}
    ours = {path.name.partition(".")[0] for one in release.folders for path in one.iterdir()}
    return names - ours - STRAYS


def _broken_optional_package(release: Release, failed: Launch) -> str | None:
    """Return the package in which the import failed, if the release does not require it."""
    if not failed.fatal:
        return None
    owners = packages_distributions()
    for module in failed.fatal["through"]:
        top = module.partition(".")[0]
        if names := set(map(canonicalize_name, owners.get(top, ()))):
            optional = not names & {release.package, *release.needs}
            return top if optional and top not in failed.hidden else None
    return None
