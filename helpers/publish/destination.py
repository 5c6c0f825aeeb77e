"""Put a built site in its folder, and touch nothing there that a build did not write."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from helpers.publish.project import check_writable, write_whole
from helpers.runtime.errors import InputError

MARKER, FORMAT = ".casebook", 1  # it lists the files that the last build wrote
HOSTING = {".git", "CNAME", ".nojekyll"}  # what a folder for a site may hold before its first build


def check(out: Path) -> None:
    """Refuse, before any work is done, a folder that is someone's own or cannot be written."""
    if out.exists() and not (out / MARKER).exists():
        others = not out.is_dir() or {entry.name for entry in out.iterdir()} - HOSTING
        if others:
            raise InputError(
                f"{out} holds something other than a built casebook; choose another --out"
            )
    _listed(out)
    check_writable(out)


def install(html: Path, out: Path) -> None:
    """Replace the last build's files with those in `html`."""
    (html / ".nojekyll").touch()
    for left_behind in out.glob(f"{MARKER}-*/"):  # the hidden copy of a build that was killed
        shutil.rmtree(left_behind)
    new, present, old = _files(html), _files(out), _listed(out)
    if old is None:
        old = {name for name in present if name in new or _looks_built(name, html)}
    if taken := sorted(new & present - old - HOSTING):
        raise InputError(f"{out / taken[0]} is not from a build, and this one would replace it")
    _list(out, old | new)  # so that a build which is cut short can still be replaced
    with tempfile.TemporaryDirectory(dir=out, prefix=f"{MARKER}-") as folder:
        copy = Path(shutil.copytree(html, Path(folder, "new")))  # a full disk stops it here
        for name in new:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).replace(out / name)
    for name in old & present - new:
        (out / name).unlink()
        with suppress(OSError):  # the folder is not empty
            os.removedirs((out / name).parent)
    _list(out, new)


def _files(folder: Path) -> set[str]:
    names = set()
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        names |= {Path(parent, name).relative_to(folder).as_posix() for name in files}
    return names


def _listed(out: Path) -> set[str] | None:
    """The files of the last build. None for one whose marker is empty, as the first ones were."""
    if not (out / MARKER).exists():
        return set()
    if not (content := (out / MARKER).read_bytes()):
        return None
    with suppress(ValueError, KeyError, TypeError):
        if (marker := json.loads(content))["format"] == FORMAT:
            return set(marker["files"])
    raise InputError(f"{out / MARKER} is damaged, or from a later release; empty it to go on")


def _looks_built(name: str, html: Path) -> bool:
    """Whether a file is in one of Sphinx's own folders, or is a page among other pages."""
    top, _, rest = name.partition("/")
    return bool(rest) and (html / top).is_dir() and (top.startswith("_") or rest.endswith(".html"))


def _list(out: Path, names: set[str]) -> None:
    text = json.dumps({"format": FORMAT, "files": sorted(names)}, indent=0)
    write_whole(out / MARKER, text.encode())
