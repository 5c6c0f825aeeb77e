"""The JavaScript for widgets, maths and search, fetched at build time so that pages need no CDN."""

import shutil
import tarfile
from fnmatch import fnmatch
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

from helpers.publish.project import extract
from helpers.runtime.errors import Failure
from helpers.runtime.files import scratch_beside
from helpers.runtime.process import run_captured


class Script(NamedTuple):
    """An npm package, the file that a page loads, and patterns for the files that go with it.

    If the package leaves its licence out, `licensed_as` names a Python package that has the same.
    """

    package: str
    entry: str
    companions: tuple[str, ...]
    licensed_as: str | None = None


SCRIPTS = {
    "widgets": Script(
        "@jupyter-widgets/html-manager@1.0.15",
        "dist/embed.js",
        ("dist/*.woff*", "dist/*.ttf", "dist/embed.js.LICENSE.txt"),
        licensed_as="ipywidgets",  # the two are released from one repository
    ),
    "maths": Script("mathjax@3.2.2", "es5/tex-svg-full.js", ("LICENSE",)),
    "search": Script("minisearch@7.2.0", "dist/umd/index.js", ("LICENSE.txt",)),
}


def address(name: str, cache: Path, static: Path) -> str:
    """Copy a script into `static` and give its path there, or its CDN address if npm fails."""
    if path := _copy(name, cache, static):
        return path
    script = SCRIPTS[name]
    print(f"npm could not fetch {script.package}, so pages will load it from a CDN")
    return f"https://cdn.jsdelivr.net/npm/{script.package}/{script.entry}"


def _copy(name: str, cache: Path, static: Path) -> str | None:
    script = SCRIPTS[name]
    folder = cache / script.package.replace("/", "-")
    if not folder.is_dir():
        try:
            _fetch(script, folder)
        except (OSError, Failure, tarfile.TarError):
            return None
    shutil.copytree(folder, static / name)
    if script.licensed_as:
        (static / name / "LICENSE").write_text(_licence_of(script.licensed_as), encoding="utf-8")
    return f"{name}/{script.entry}"


def _licence_of(package: str) -> str:
    installed = distribution(package)
    text = installed.read_text("licenses/LICENSE") or installed.read_text("LICENSE")
    if not text:
        raise Failure(f"{package} is installed without the licence that the site must carry")
    return text


def _fetch(script: Script, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_beside(folder) as scratch:
        command = ["npm", "pack", "--silent", "--fetch-retries=0", script.package]
        ended = run_captured(command, timeout=180, cwd=scratch)
        if ended.status != 0:
            raise Failure(f"npm pack: {ended}")
        wanted = [f"package/{pattern}" for pattern in (script.entry, *script.companions)]
        with tarfile.open(next(scratch.glob("*.tgz"))) as archive:
            members = [m for m in archive if any(fnmatch(m.name, pattern) for pattern in wanted)]
            extract(archive, members, str(scratch))
        (scratch / "package").rename(folder)


def settings(cache: Path, static: Path) -> dict[str, object]:
    """Return what Sphinx must be told of the scripts."""
    search = _copy("search", cache, static)
    if not search:
        print(f"npm could not fetch {SCRIPTS['search'].package}, so search will not correct typos")
    return {
        "search_library": search or "",
        "nb_ipywidgets_js": {address("widgets", cache, static): {"defer": "defer"}},
        "mathjax_path": address("maths", cache, static),
    }
