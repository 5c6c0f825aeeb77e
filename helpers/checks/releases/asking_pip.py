"""Everything that is asked of pip, which brings the user's index, credentials and constraints."""

import hashlib
import json
import os
import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from packaging.version import InvalidVersion, Version

from helpers.errors import InputError
from helpers.isolated import Ended, run_to_end

# A user's settings say where packages come from. These would say what is installed, or where.
OVERRULED = (
    *("USER", "UPGRADE", "FORCE_REINSTALL", "IGNORE_INSTALLED", "NO_DEPS", "DRY_RUN"),
    *("REQUIRE_VIRTUALENV", "REQUIRE_VENV", "QUIET", "VERBOSE"),
)
SOURCE = re.compile(r"^[^=]*\.((extra-)?index-url|find-links|no-index)=.*", re.MULTILINE)


class NotInstallable(InputError):
    """pip could not find, resolve or build what was asked for."""


def listed_versions(package: str) -> list[Version]:
    """Pre-releases are among them, as are those for another Python. Yanked ones are not."""
    listing = _pip("index", "versions", "--pre", "--ignore-requires-python", package)
    line = listing.partition("Available versions:")[2].partition("\n")[0]
    versions = set()
    for word in line.split(","):
        try:
            versions.add(Version(word))
        except InvalidVersion:
            continue
    return sorted(versions)


def would_install(requirement: str, *options: str) -> list[dict[str, Any]]:
    """pip's report of what this environment lacks for `requirement`. It changes nothing."""
    dry = ("--dry-run", "--target=", "--upgrade-strategy=only-if-needed")
    with TemporaryDirectory(prefix="casebook-pip-") as scratch:
        report = Path(scratch, "report.json")
        _pip("install", *dry, f"--report={report}", *options, requirement)
        return json.loads(report.read_bytes())["install"]


def unpack(requirement: str, folder: Path) -> None:
    """Install one distribution, alone, in a folder. Python compiles what is later imported."""
    where = (f"--target={folder}", "--prefix=", f"--root={folder.anchor}")
    _pip("install", "--no-deps", "--no-compile", *where, requirement)


def sources() -> str:
    """A digest of where pip looks. The addresses are not kept, as they may hold a password."""
    return _sources(tuple(item for item in os.environ.items() if item[0].startswith("PIP_")))


@cache
def _sources(_variables: tuple[tuple[str, str], ...]) -> str:
    lines = sorted(found[0] for found in SOURCE.finditer(_pip("config", "list")))
    return hashlib.sha256(repr(lines).encode()).hexdigest()[:16]


def _pip(*arguments: str) -> str:
    if not find_spec("pip"):
        raise InputError("this environment has no pip; add it with `python -m ensurepip`")
    settings = {f"PIP_{name}": "0" for name in OVERRULED}
    settings |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1", "PIP_NO_COLOR": "1"}
    done = run_to_end([sys.executable, "-P", "-m", "pip", *arguments], os.environ | settings)
    if done.status:
        raise NotInstallable(_cause(done))
    return done.stdout


def _cause(done: Ended) -> str:
    """pip's own words, without its list of every version."""
    stderr = done.stderr
    if conflict := re.search(r"The conflict is caused by:\n((?: +\S.*\n)+)", done.stdout):
        return "these conflict: " + "; ".join(map(str.strip, conflict[1].splitlines()))
    if "no such option" in stderr:
        return "this pip is too old; 22.2 or later is needed"
    errors = re.findall(r"^(?:ERROR|error): (?!Ignored|Could not find a version)(.+)", stderr, re.M)
    cause = errors[0] if errors else stderr.strip().rpartition("\n")[2]
    return f"{cause} (the index did not answer)" if "Retrying (" in stderr else cause
