"""Install a named release beside this environment, with whatever the environment lacks for it.

pip resolves the release against what is installed. Each distribution that it would add goes into a
cached folder of its own, which releases share. A plan says which folders make up one release.
"""

import hashlib
import json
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

from helpers.checks.releases import asking_pip
from helpers.checks.releases.asking_pip import NotInstallable
from helpers.checks.releases.storage import cache_folder, made_once, recall, remember
from helpers.errors import InputError

Plan = dict[str, Any]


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
    """The folder that holds the release's files, laid out as site-packages would have them."""
    return install(package, version).folder


def install(package: str, version: str) -> Release:
    """`package` may name extras, as in "transformers[torch]". Once cached, it needs no network."""
    wanted, number = package_named(package), version_named(version)
    plans = cache_folder() / "plans" / f"{wanted}-{number}"
    usable = [plan for plan in map(recall, sorted(plans.glob("*.json"))) if _holds(plan)]
    sources = asking_pip.sources()
    plan = next((plan for plan in usable if plan["sources"] == sources), None)
    if plan is None:
        try:
            plan = _carry_out(wanted, number) | {"sources": sources}
        except NotInstallable as error:
            if not usable:  # else pip now looks elsewhere, as it may when it is set to be offline
                raise NotInstallable(f"{package} {version} cannot be installed: {error}") from None
            plan = usable[0]
        remember(plans / f"{_digest([plan['sources'], plan['beside']])}.json", plan)
    folders = tuple(map(_folder_of, plan["parts"]))
    brought = {part["name"]: part["version"] for part in plan["parts"][1:]}
    return Release(wanted.name, str(number), folders, brought, frozenset(plan["beside"]))


def package_named(text: str) -> Requirement:
    try:
        wanted = Requirement(text)
    except InvalidRequirement:
        raise InputError(f"{text!r} is not the name of a package") from None
    if wanted.specifier or wanted.url or wanted.marker:
        raise InputError(f"give the package's name alone, such as {wanted.name}, not {text!r}")
    wanted.name = canonicalize_name(wanted.name)
    return wanted


def version_named(text: str) -> Version:
    if not isinstance(text, str):  # as a float, 4.50 would be 4.5
        raise InputError(f"write the version {text!r} as a string")
    try:
        return Version(text)
    except InvalidVersion:
        raise InputError(f"{text!r} is not a version, such as 4.48.0") from None


def found_in(name: str, folders: Iterable[Path | str]) -> Distribution | None:
    return next(iter(distributions(name=name, path=list(map(str, folders)))), None)


def _carry_out(wanted: Requirement, number: Version) -> Plan:
    pinned = f"{wanted}=={number}"
    parts = list(map(_part, asking_pip.would_install(pinned)))
    if all(part["name"] != wanted.name for part in parts):  # an installed copy may have been edited
        parts += map(_part, asking_pip.would_install(pinned, "--no-deps", "--ignore-installed"))
    parts.sort(key=lambda part: (part["name"] != wanted.name, part["name"]))
    for part in parts:
        made_once(_folder_of(part), partial(_fill, part.pop("requirement")))
    needs = _needs(wanted, list(map(_folder_of, parts))) - {wanted.name}
    return {"parts": parts, "beside": {name: _installed(name) for name in sorted(needs)}}


def _part(reported: dict[str, Any]) -> dict[str, Any]:
    """What a plan keeps of one entry in pip's report."""
    name, version = canonicalize_name(reported["metadata"]["name"]), reported["metadata"]["version"]
    origin = reported["download_info"]
    address, vcs = urlparse(origin["url"]), origin.get("vcs_info")
    file = url2pathname(address.path) if address.scheme == "file" else None
    direct = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    hashes = origin.get("archive_info", {}).get("hashes", {})
    stamp = _stamp(file)
    return {
        "name": name,
        "version": version,
        "requirement": f"{name} @ {direct}" if reported["is_direct"] else f"{name}==={version}",
        "content": _digest(hashes.get("sha256") or [direct, stamp]),
        "file": file,
        "stamp": stamp,
    }


def _fill(requirement: str, folder: Path) -> None:
    asking_pip.unpack(requirement, folder)
    # pip names this interpreter in each script, but other environments share the cache.
    shebang = "#!/usr/bin/env python{}.{}\n".format(*sys.version_info).encode()
    for script in filter(Path.is_file, folder.glob("bin/*")):
        text = script.read_bytes()
        if text.startswith((f"#!{sys.executable}".encode(), b"#!/bin/sh\n'''exec' ")):
            script.write_bytes(shebang + text.partition(b"\n")[2])


def _holds(plan: Any) -> bool:
    """Whether its folders remain, and nothing that it was made from has changed."""
    try:
        return all(_installed(name) == then for name, then in plan["beside"].items()) and all(
            _folder_of(part).is_dir() and _stamp(part["file"]) in (None, part["stamp"])
            for part in plan["parts"]
        )
    except (KeyError, TypeError):
        return False


def _needs(wanted: Requirement, folders: list[Path]) -> set[str]:
    """The names of all that `wanted` requires, directly or not."""
    seen: set[tuple[str, str]] = set()
    todo = [wanted]
    while todo:
        one = todo.pop()
        name = canonicalize_name(one.name)
        extras = [extra for extra in ("", *one.extras) if (name, extra) not in seen]
        seen |= {(name, extra) for extra in extras}
        found = found_in(name, [*folders, *sys.path]) if extras else None
        for text in (found and found.requires) or ():
            try:
                other = Requirement(text)
            except InvalidRequirement:  # an old spelling, which an old pip still takes
                continue
            if not other.marker or any(other.marker.evaluate({"extra": e}) for e in extras):
                todo.append(other)
    return {name for name, _ in seen}


def _installed(name: str) -> str | None:
    found = found_in(name, sys.path)
    return found.version if found else None


def _folder_of(part: dict[str, Any]) -> Path:
    return cache_folder() / "packages" / f"{part['name']}-{part['version']}-{part['content']}"


def _stamp(file: str | None) -> list[int] | None:
    """A wheel in a local folder may be built again under the same name."""
    if not (file and Path(file).is_file()):
        return None
    status = Path(file).stat()
    return [status.st_size, status.st_mtime_ns]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
