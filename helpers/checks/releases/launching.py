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

from helpers.checks.releases import child_startup, disk_space
from helpers.checks.releases.installing import SHEBANG, Release, found_in
from helpers.runtime import usage
from helpers.runtime.process import Ended, run_captured

STRAYS = {"test", "tests", "docs", "examples", "benchmarks", "scripts"}  # shipped by mistake
MOST_HIDDEN = 4
NOT_STARTED = 127
PLACES = "the working directory, TMPDIR and wherever else it writes"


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
    """If an installed package that the release does not require breaks its import, run again
    with that package hidden. `homes` gives the folder from which another module must come.
    """
    homes = {**(homes or {}), **dict.fromkeys(modules_of(release), release.folder)}

    def attempt(hidden: tuple[str, ...]) -> Launch:
        return _attempt(release, command, hidden, timeout, variables or {}, homes)

    first = latest = attempt(tuple(without))
    for _ in range(MOST_HIDDEN):
        if not (latest.fatal and (culprit := _optional_culprit(release, latest))):
            break
        latest = attempt((*latest.hidden, culprit))
    output = latest.ended.stdout + latest.ended.stderr
    was_needed = latest.ended.status and re.search("ImportError|ModuleNotFoundError", output)
    return first if was_needed or latest.fatal else latest


def modules_of(release: Release) -> list[str]:
    """Its import names. In a namespace that others share, one is dotted, as in google.protobuf."""
    return [name for name in _modules_in(release.folder) if name.partition(".")[0] not in STRAYS]


def _modules_in(folder: Path) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        name = path.name.partition(".")[0]
        if not name.isidentifier() or name in ("bin", "__pycache__"):
            continue
        if path.is_file():
            yield from [name] if path.name.removeprefix(name) in all_suffixes() else []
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
    with disk_space.temporary_folder("casebook-release-") as scratch:
        settings = {
            "folders": release.folders,
            "homes": {name: home.joinpath(*name.split(".")[:-1]) for name, home in homes.items()},
            "hidden": [*hidden, *_left_over(release)],
        }
        (scratch / "settings.json").write_text(json.dumps(settings, default=str))
        usage.note(f"{child_startup.__name__}:{usage.WHOLE}")
        shutil.copyfile(child_startup.__file__, scratch / "sitecustomize.py")
        (log := scratch / "notes").touch()
        programs = [*(folder / "bin" for folder in release.folders), Path(sys.executable).parent]
        paths = {
            "PYTHONPATH": _before("PYTHONPATH", [scratch, *release.folders]),
            "PATH": _before("PATH", programs),
        }
        try:
            ended = run_captured(command, {**os.environ, **variables, **paths}, timeout)
        except OSError as error:
            if error.filename is None:  # this machine could start no process at all
                raise
            ended = _not_started(command[0], error)
        disk_space.check_failure("the command", ended, PLACES)
        if ended.status != 0:
            disk_space.check_room(Path.cwd())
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
    """As a shell would report it. The program may be one that only other releases have."""
    words = f"cannot run {program!r}: {error.strerror}"
    if " " in program:
        words += "; give the command as separate words, or to `sh -c`"
    elif program.endswith(".py"):
        words += "; put `python` before it"
    return Ended(NOT_STARTED, "", words)


def _before(variable: str, folders: Sequence[Path | str]) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def _left_over(release: Release) -> set[str]:
    """Top-level modules that the installed copy has and this release has not."""
    installed = found_in(release.package, sys.path)
    record = (installed and installed.read_text("RECORD")) or ""
    names = {a or b for a, b in re.findall(r"^(?:(\w+)/__init__|(\w+))\.py,", record, re.M)}
    ours = {path.name.partition(".")[0] for one in release.folders for path in one.iterdir()}
    return names - ours - STRAYS


def _optional_culprit(release: Release, failed: Launch) -> str | None:
    """The package that the release's code called or imported from, if it can do without."""
    owners = packages_distributions()
    for module in (failed.fatal or {}).get("through", ()):
        top = module.partition(".")[0]
        if names := set(map(canonicalize_name, owners.get(top, ()))):
            optional = not names & {release.package, *release.needs}
            return top if optional and top not in failed.hidden else None
    return None
