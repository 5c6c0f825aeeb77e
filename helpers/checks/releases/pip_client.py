"""Run pip to list, resolve or unpack a release, and find the sources that it could not read.

pip gets only the user's settings that say where packages come from, and which are allowed. A list
of what to leave out would miss each option that a new pip adds, and many of them change what pip
prints or where it installs.
"""

import configparser
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse
from urllib.request import url2pathname

from packaging.version import InvalidVersion, Version

from helpers.checks.releases.storage import cache_folder, check_exit_for_disk_full, temporary_folder
from helpers.runtime.errors import InputError
from helpers.runtime.process import Ended, run_captured

SOURCES = ("index-url", "extra-index-url", "find-links", "no-index")
CONNECTION = (
    *("cert", "client-cert", "trusted-host", "proxy", "no-proxy-env", "keyring-provider"),
    *("timeout", "retries", "resume-retries", "cache-dir", "no-cache-dir", "refresh-package"),
    *("use-feature", "use-deprecated"),
)
# These can forbid a release. They do not apply to the listing, so that it is skipped, not unseen.
RESTRICTIONS = ("constraint", "only-binary", "no-binary", "uploaded-prior-to", "require-hashes")
BUILDING = (
    *("prefer-binary", "ignore-requires-python", "build-constraint", "no-build-isolation"),
    *("config-settings", "use-pep517", "check-build-dependencies"),
)
ALIASES = {"pypi-url": "index-url", "default-timeout": "timeout"}
CUMULATIVE = ("only-binary", "no-binary")  # a later value adds to these, and replaces any other
PRECEDENCE = ("global", "user", "site", "env")  # of configuration files; a later one wins
FIXED_VARIABLES = {
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_INPUT": "1",
    "PIP_NO_COLOR": "1",
    "PIP_PROGRESS_BAR": "off",
    "PYTHONIOENCODING": "utf-8",
}
TRUE = ("y", "yes", "t", "true", "on", "1")
FORCING_COLOR = ("FORCE_COLOR", "TTY_COMPATIBLE")


# What pip prints.
AVAILABLE = re.compile(r"^Available versions: (.*)", re.MULTILINE)
OTHER_PLATFORM = re.compile(r"Skipping link: none of the wheel's tags .*?: (\w+://\S+)")
YANKED = re.compile(r"Skipping link: yanked for reason: .*?: (\w+://\S+) \(from ", re.DOTALL)
NOT_FETCHED = re.compile(r"^ *Could not fetch URL (\S+)(?: \(from \S+\))?: (.*)", re.MULTILINE)
NOT_A_PAGE = re.compile(r"Skipping page (\S+) because (the GET request got Content-Type: \S+)[.;] ")
NOT_TRUSTED = re.compile(r"The repository located at (\S+) is not a trusted or secure host")

Settings = Mapping[str, str]


def user_settings() -> dict[str, str]:
    """Return the settings that apply, by their options' names, as `pip install` would see them."""
    files = configparser.RawConfigParser()
    files.optionxform = _option  # type: ignore[method-assign, assignment]
    try:
        files.read(_configuration_files())
    except (configparser.Error, UnicodeDecodeError) as error:
        raise InputError(f"pip's configuration cannot be read: {error}") from None
    items = [item for name in ("global", "install") if name in files for item in files.items(name)]
    items += [(_option(name[4:]), x) for name, x in os.environ.items() if name.startswith("PIP_")]
    settings: dict[str, str] = {}
    for name, value in items:
        if value and name in CUMULATIVE and name in settings:
            settings[name] = f"{settings.pop(name)},{value}"
        elif value:
            settings[ALIASES.get(name, name)] = value
    if "use-deprecated" in settings:  # of which the old resolver would change what is installed
        settings["use-deprecated"] = settings["use-deprecated"].replace("legacy-resolver", "")
    return subset(settings, (*SOURCES, *CONNECTION, *RESTRICTIONS, *BUILDING))


def subset(settings: Settings, names: Collection[str]) -> dict[str, str]:
    return {name: value for name, value in settings.items() if name in names}


def run_pip(settings: Settings, *arguments: str) -> Ended:
    """Run pip with these settings alone. They travel as variables, as they may hold a password."""
    variables = {f"PIP_{name.upper().replace('-', '_')}": x for name, x in settings.items()}
    return _run(arguments, variables | {"PIP_CONFIG_FILE": os.devnull})


def _run(arguments: Iterable[str], variables: Mapping[str, str]) -> Ended:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("PIP_") and name not in FORCING_COLOR
    }
    command = [sys.executable, "-P", "-m", "pip", *arguments]
    done = run_captured(command, {**inherited, **FIXED_VARIABLES, **variables})
    if done.stderr.endswith("No module named pip\n"):
        raise InputError("this environment has no pip; add it with `python -m ensurepip`")
    return done


def _option(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")


def _configuration_files() -> list[str]:
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    homes = tuple(map(os.environ.get, ("HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS")))
    return _files_that_pip_reads(chosen, homes)


@cache
def _files_that_pip_reads(chosen: str | None, _homes: tuple[str | None, ...]) -> list[str]:
    """Ask pip, since the places differ by platform. The files may set options for this call too."""
    off = ("QUIET", "VERBOSE", "DEBUG", "ISOLATED", "USER", "GLOBAL", "SITE", "REQUIRE_VIRTUALENV")
    variables = {f"PIP_{name}": "0" for name in off}
    if chosen:
        variables["PIP_CONFIG_FILE"] = chosen
    done = _run(("--python=", "config", "debug", "--python=", "--log="), variables)
    kinds = dict(re.findall(r"^(\w+):\n((?: .*\n|\n)*)", done.stdout, re.MULTILINE))
    if done.status or "global" not in kinds:
        cause = " ".join((done.stderr or done.stdout).split())[-300:]
        raise InputError(f"pip's configuration cannot be read: {cause}")
    listed = "".join(kinds.get(kind, "") for kind in PRECEDENCE)
    return re.findall(r"^  (\S.*), exists: (?:True|False)$", listed, re.MULTILINE)


class NotInstallable(InputError):
    """pip could not find, resolve or build what was asked for."""


@dataclass(frozen=True)
class Listing:
    versions: list[Version]  # with pre-releases, and those for another Python or platform
    yanked: list[Version]
    outages: list[str]  # the sources that pip could not read, whose releases are missing


def list_releases(package: str, settings: Settings) -> Listing:
    """Return every release that pip can see, oldest first."""
    arguments = ("index", "versions", "-vv", "--pre", "--ignore-requires-python", package)
    done = _pip(subset(settings, (*SOURCES, *CONNECTION)), *arguments)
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
    with temporary_folder("casebook-pip-") as scratch:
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
    """Run pip, and raise `DiskFull` if that is why it failed."""
    done = run_pip(settings, *arguments)
    check_exit_for_disk_full("pip", done, f"{cache_folder()}, TMPDIR and pip's own cache")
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


def outages(log: str, settings: Settings) -> list[str]:
    """Return a line for each source that was down, from `pip -vv`'s log. pip only skips those."""
    links = settings.get("find-links", "").split()
    indexes = [] if settings.get("no-index", "").lower() in TRUE else _indexes(settings)
    down = {place: "it does not exist" for place in (*links, *indexes) if _is_missing(place)}
    down |= dict(NOT_A_PAGE.findall(log))
    down |= {host: "it is not HTTPS, nor a trusted-host" for host in NOT_TRUSTED.findall(log)}
    forbidding = set()
    for address, reason in NOT_FETCHED.findall(log):
        index = next(_indexes_of(address, indexes), None)
        if without_credentials(address) in map(without_credentials, links):
            down[address] = _fetch_failure(reason)
        elif index and reason.startswith("403 "):
            forbidding.add(index)
        elif not (index and reason.startswith("404 ")):  # it merely lacks the package
            down[index or address] = _fetch_failure(reason)
    # An index on S3, such as PyTorch's, answers 403 for a package that it lacks. One that refuses
    # the user refuses its front page too.
    down |= {index: "403 Forbidden" for index in forbidding if not _has_front_page(index, settings)}
    return [without_credentials(f"{place} ({reason})") for place, reason in down.items()]


def without_credentials(text: str) -> str:
    """Remove the user, password and query from each URL in a text."""
    return re.sub(r"(?<=://)[^/\s]*@|(?<=[\w/])\?[^\s=]+=[^\s)]*", "", text)


def _indexes(settings: Settings) -> list[str]:
    main = settings.get("index-url", "https://pypi.org/simple")
    return [main, *settings.get("extra-index-url", "").split()]


def _indexes_of(address: str, indexes: list[str]) -> Iterator[str]:
    """Yield each index of which this is a project's page."""
    parent = without_credentials(address).rstrip("/").rpartition("/")[0]
    for index in indexes:
        local = _local_path(index)
        if parent in (without_credentials(index).rstrip("/"), local and local.absolute().as_uri()):
            yield index


def _local_path(place: str) -> Path | None:
    address = urlparse(place)
    if address.scheme == "file":
        return Path(url2pathname(address.path))
    return None if address.scheme else Path(place).expanduser()


def _is_missing(place: str) -> bool:
    path = _local_path(place)
    return path is not None and not path.exists()


def _has_front_page(index: str, settings: Settings) -> bool:
    alone = subset(settings, CONNECTION) | {"no-index": "1", "find-links": index.rstrip("/") + "/"}
    return "Fetched page " in run_pip(alone, "index", "versions", "-vv", "pip").stdout


def _fetch_failure(reason: str) -> str:
    """Return the cause of a failed fetch, without urllib3's account of its pools and retries."""
    cause = re.search(
        r"too many \d+ error responses|\[Errno -?\d+\] [\w ]+|[Rr]ead timed out", reason
    )
    return cause[0] if cause else reason.removesuffix(" - skipping").partition(" for url")[0][:200]
