"""Ask pip to list, resolve or unpack a release."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from packaging.version import InvalidVersion, Version

from helpers.checks.releases import disk_space
from helpers.checks.releases.outages import outages, without_credentials
from helpers.checks.releases.pip_settings import CONNECTION, SOURCES, Settings, only, run_pip
from helpers.checks.releases.storage import cache_folder
from helpers.runtime.errors import InputError
from helpers.runtime.process import Ended

AVAILABLE = re.compile(r"^Available versions: (.*)", re.MULTILINE)
OTHER_PLATFORM = re.compile(r"Skipping link: none of the wheel's tags .*?: (\w+://\S+)")
YANKED = re.compile(r"Skipping link: yanked for reason: .*?: (\w+://\S+) \(from ", re.DOTALL)


class NotInstallable(InputError):
    """pip could not find, resolve or build what was asked for."""


@dataclass(frozen=True)
class Listing:
    versions: list[Version]  # with pre-releases, and those for another Python or platform
    yanked: list[Version]
    outages: list[str]  # the sources that pip could not read, whose releases are missing


def listing(package: str, settings: Settings) -> Listing:
    """Return every release that pip can see, oldest first."""
    arguments = ("index", "versions", "-vv", "--pre", "--ignore-requires-python", package)
    done = _pip(only(settings, (*SOURCES, *CONNECTION)), *arguments)
    available = AVAILABLE.search(done.stdout)
    if not (available or "No matching distribution" in done.stderr):
        raise NotInstallable(f"pip cannot list the releases of {package}: {_cause(done)}")
    found = [_version(word) for word in available[1].split(",")] if available else []
    found += [version_in(url, package) for url in OTHER_PLATFORM.findall(done.stdout)]
    versions = set(filter(None, found))
    yanked = set(filter(None, (version_in(url, package) for url in YANKED.findall(done.stdout))))
    return Listing(
        sorted(versions), sorted(yanked - versions), outages(done.stdout + done.stderr, settings)
    )


def would_install(
    requirement: str, settings: Settings, *options: str
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return pip's report of what this environment lacks, and the sources that were down."""
    with disk_space.temporary_folder("casebook-pip-") as scratch:
        report = scratch / "report.json"
        arguments = ("install", "-vv", "--dry-run", f"--report={report}", *options, requirement)
        done = _pip(settings, *arguments)
        down = outages(done.stdout + done.stderr, settings)
        if done.status:
            unread = f"; pip could not read {', '.join(down)}" if down else ""
            raise NotInstallable(_cause(done) + unread)
        return json.loads(report.read_bytes())["install"], down


def unpack(requirement: str, settings: Settings, folder: Path) -> None:
    """Install one distribution, alone, in a folder. Python compiles what is later imported."""
    done = _pip(settings, "install", "--no-deps", "--no-compile", f"--target={folder}", requirement)
    if done.status:
        raise NotInstallable(_cause(done))


def version_in(url: str, package: str) -> Version | None:
    """Return the version in the name of an archive, or None if it is not one of this package."""
    name = package.replace("-", "[-_.]+")
    archive = rf"{name}-(?:([^-]+)-.+\.whl|(.+)\.(?:tar\.\w+|tgz|zip))"
    found = re.fullmatch(archive, unquote(urlparse(url).path).rpartition("/")[2], re.IGNORECASE)
    return _version(found[1] or found[2]) if found else None


def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def _pip(settings: Settings, *arguments: str) -> Ended:
    done = run_pip(settings, *arguments)
    disk_space.check_failure("pip", done, f"{cache_folder()}, TMPDIR and pip's own cache")
    return done


def _cause(done: Ended) -> str:
    """Return pip's own words, without its list of every version."""
    stderr = without_credentials(done.stderr)
    if conflict := re.search(r"The conflict is caused by:\n((?: +\S.*\n)+)", done.stdout):
        return "these conflict: " + "; ".join(map(str.strip, conflict[1].splitlines()))
    if "no such option" in stderr:
        return "this pip is too old; 22.2 or later is needed"
    errors = re.findall(
        r"^ *(?:ERROR|error): (?!Ignored|Could not find a version)(.+)", stderr, re.M
    )
    return errors[0] if errors else stderr.strip().rpartition("\n")[2] or f"pip ended with {done}"
