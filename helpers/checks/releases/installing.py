"""Install a named release beside this environment, with whatever the environment lacks for it.

pip resolves the release against what is installed. Each distribution that it would add goes into a
cached folder of its own, which releases share. A plan says which folders make up one release.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from helpers.checks.releases import pip_client
from helpers.checks.releases.pip_client import (
    RESTRICTIONS,
    SOURCES,
    NotInstallable,
    Settings,
    subset,
    user_settings,
)
from helpers.checks.releases.storage import (
    cache_folder,
    create_once,
    is_intact,
    read_json,
    reporting_disk_full,
    short_hash,
    write_json,
)
from helpers.runtime.errors import InputError

Plan = dict[str, Any]
SHEBANG = "#!/usr/bin/env python{}.{}\n".format(*sys.version_info).encode()


@dataclass(frozen=True)
class Release:
    package: str
    version: str
    folders: tuple[Path, ...]  # the release's own, then those of the dependencies that it brought
    brought: dict[str, str]  # those dependencies, and their versions
    needs: frozenset[str]  # every distribution that it requires, brought or not

    @property
    def folder(self) -> Path:
        return self.folders[0]

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


def release_folder(package: str, version: str) -> Path:
    """Return the folder that holds the release's files, laid out as in site-packages."""
    return install(package, version).folder


def install(package: str, version: str, *, strict: bool = False) -> Release:
    """Return the release, from the cache if it is intact there. That needs no network.

    `package` may name extras, as in "transformers[torch]". Unless `strict`, 2.5.0+cpu stands in for
    2.5.0 where the index has only that, and dependencies may be chosen while a source is down.
    A strict `version` is spelled as the index spells it.
    """
    wanted, number = parse_package(package), parse_version(version)
    try:
        with reporting_disk_full(cache_folder()):
            plan = _plan(wanted, number, strict)
    except NotInstallable as error:
        raise NotInstallable(f"{package} {version} cannot be installed: {error}") from None
    own, *others = plan["parts"]
    brought = {part["name"]: part["version"] for part in others}
    folders = tuple(map(_folder_of, plan["parts"]))
    exact = str(Version(own["version"]))
    return Release(wanted.name, exact, folders, brought, frozenset(plan["beside"]))


def parse_package(text: str) -> Requirement:
    try:
        wanted = Requirement(text)
    except InvalidRequirement:
        raise InputError(f"{text!r} is not the name of a package") from None
    if wanted.specifier or wanted.url or wanted.marker:
        raise InputError(f"give the package's name alone, such as {wanted.name}, not {text!r}")
    wanted.name = canonicalize_name(wanted.name)
    return wanted


def parse_version(text: str) -> Version:
    if not isinstance(text, str):  # as a float, 4.50 would be 4.5
        raise InputError(f"write the version {text!r} as a string")
    try:
        return Version(text)
    except InvalidVersion:
        raise InputError(f"{text!r} is not a version, such as 4.48.0") from None


def find_distribution(name: str, folders: Iterable[Path | str]) -> Distribution | None:
    return next(iter(distributions(name=name, path=list(map(str, folders)))), None)


def _plan(wanted: Requirement, number: Version, strict: bool) -> Plan:
    """Return a plan whose folders are intact: a cached one, or else a new one."""
    settings = user_settings()
    context = {
        "sources": short_hash(subset(settings, SOURCES)),
        "restrictions": _restrictions(settings),
    }
    folder = cache_folder() / "plans" / f"{wanted}-{number}"
    cached = [
        plan
        for plan in map(read_json, sorted(folder.glob("*.json")))
        if _is_current(plan, number, context["restrictions"], strict)
    ]
    cached.sort(key=lambda plan: bool(plan.get("outages")))
    for plan in cached:
        if plan["sources"] == context["sources"] and not plan.get("outages") and _is_intact(plan):
            return plan
    try:
        parts, outages = _resolve(wanted, number, settings, strict)
        if outages and (earlier := next(filter(_is_intact, cached), None)):
            return earlier
        if outages and strict and len(parts) > 1:
            raise NotInstallable(f"pip could not read {', '.join(outages)} for its dependencies")
        for part in parts:
            create_once(
                _folder_of(part), partial(_unpack_portable, part.pop("requirement"), settings)
            )
    except NotInstallable as error:
        # pip may now look elsewhere, as when it is set to be offline.
        if earlier := next(filter(_is_intact, cached), None):
            return earlier
        raise NotInstallable(
            f"its cached copy fails its check, and {error}" if cached else error
        ) from None
    needs = _needs(wanted, list(map(_folder_of, parts))) - {wanted.name}
    plan = context | {
        "parts": parts,
        "beside": {name: _installed(name) for name in sorted(needs)},
        "stands_in": Version(parts[0]["version"]) != number,
        "outages": bool(outages),
    }
    name = short_hash([context, plan["beside"], plan["stands_in"], plan["outages"]])
    write_json(folder / f"{name}.json", plan)
    return plan


def _resolve(
    wanted: Requirement, number: Version, settings: Settings, strict: bool
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the parts to install, the release's own first, and the sources that were down."""
    pinned = f"{wanted}==={number}" if strict else f"{wanted}=={number}"
    reported, outages = pip_client.would_install(pinned, settings)
    parts = list(map(_part, reported))
    if all(part["name"] != wanted.name for part in parts):  # an installed copy may have been edited
        reported, more = pip_client.would_install(
            pinned, settings, "--no-deps", "--ignore-installed"
        )
        parts, outages = [*parts, *map(_part, reported)], outages or more
    parts.sort(key=lambda part: (part["name"] != wanted.name, part["name"]))
    if (chosen := Version(parts[0]["version"])) != number and not strict:
        # ==1.1 matches 1.1+cu130, and pip prefers it. Only === tells them apart.
        listing = pip_client.list_releases(wanted.name, settings)
        for listed in (*listing.versions, *listing.yanked):
            if listed == number:
                return _resolve(wanted, listed, settings, strict=True)
        if listing.outages:
            raise NotInstallable(
                f"pip finds only {chosen}, and could not read {listing.outages[0]}"
            )
    return parts, outages


def _restrictions(settings: Settings) -> str:
    """Return a digest of the settings that limit what pip may install, and of constraint files."""
    files = map(Path, settings.get("constraint", "").split())
    texts = [file.read_bytes().hex() for file in files if file.is_file()]
    return short_hash([subset(settings, RESTRICTIONS), texts])


def _part(reported: dict[str, Any]) -> dict[str, Any]:
    """Return what a plan keeps of one entry in pip's report."""
    name, version = canonicalize_name(reported["metadata"]["name"]), reported["metadata"]["version"]
    origin = reported["download_info"]
    address, vcs = urlparse(origin["url"]), origin.get("vcs_info")
    file = url2pathname(address.path) if address.scheme == "file" else None
    direct = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    hashes = origin.get("archive_info", {}).get("hashes", {})
    stamp = _stamp(file)
    # pip matches === with the archive's name. METADATA may say 2024.01.05 for 2024.1.5.
    spelled = pip_client.version_in(origin["url"], name) or version
    return {
        "name": name,
        "version": version,
        "requirement": f"{name} @ {direct}" if reported["is_direct"] else f"{name}==={spelled}",
        "content": short_hash(hashes.get("sha256") or [direct, stamp]),
        "file": file,
        "stamp": stamp,
    }


def _unpack_portable(requirement: str, settings: Settings, folder: Path) -> None:
    """Unpack a distribution, with scripts that run under any environment's Python."""
    pip_client.unpack(requirement, settings, folder)
    # pip names this interpreter in each script, but other environments share the cache.
    for script in filter(Path.is_file, folder.glob("bin/*")):
        text = script.read_bytes()
        if text.startswith((f"#!{sys.executable}".encode(), b"#!/bin/sh\n'''exec' ")):
            script.write_bytes(SHEBANG + text.partition(b"\n")[2])


def _is_current(plan: Any, number: Version, restrictions: str, strict: bool) -> bool:
    """Return whether a plan is for this release, and nothing that it was made from has changed."""
    try:
        is_exact = Version(plan["parts"][0]["version"]) == number
        return (
            "sources" in plan
            and (is_exact or (plan.get("stands_in", False) and not strict))
            and not (strict and plan.get("outages") and len(plan["parts"]) > 1)
            and plan.get("restrictions", restrictions) == restrictions
            and all(_installed(name) == then for name, then in plan["beside"].items())
            and all(_stamp(part["file"]) in (None, part["stamp"]) for part in plan["parts"])
        )
    except (LookupError, TypeError, InvalidVersion):
        return False


def _is_intact(plan: Plan) -> bool:
    return all(is_intact(_folder_of(part)) for part in plan["parts"])


def _needs(wanted: Requirement, folders: list[Path]) -> set[str]:
    """Return the names of all that `wanted` requires, directly or not."""
    seen: set[tuple[str, str]] = set()
    todo = [wanted]
    while todo:
        one = todo.pop()
        name = canonicalize_name(one.name)
        extras = [extra for extra in ("", *one.extras) if (name, extra) not in seen]
        seen |= {(name, extra) for extra in extras}
        found = find_distribution(name, [*folders, *sys.path]) if extras else None
        for text in (found and found.requires) or ():
            try:
                other = Requirement(text)
            except InvalidRequirement:  # an old spelling, which an old pip still takes
                continue
            if not other.marker or any(other.marker.evaluate({"extra": e}) for e in extras):
                todo.append(other)
    return {name for name, _ in seen}


def _installed(name: str) -> str | None:
    found = find_distribution(name, sys.path)
    return found.version if found else None


def _folder_of(part: dict[str, Any]) -> Path:
    return cache_folder() / "packages" / f"{part['name']}-{part['version']}-{part['content']}"


def _stamp(file: str | None) -> list[int] | None:
    """Return a local wheel's size and time, since it may be built again under the same name."""
    if not (file and Path(file).is_file()):
        return None
    status = Path(file).stat()
    return [status.st_size, status.st_mtime_ns]
