"""The JavaScript for widgets and maths, fetched at build time so that pages need no CDN."""

import shutil
import subprocess
import tarfile
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple


class Script(NamedTuple):
    """An npm package, the file that a page loads, and patterns for the files that go with it."""

    package: str
    entry: str
    companions: tuple[str, ...]


SCRIPTS = {
    "widgets": Script(
        "@jupyter-widgets/html-manager@1.0.15",
        "dist/embed.js",
        ("dist/*.woff*", "dist/*.ttf", "dist/embed.js.LICENSE.txt", "LICENSE"),
    ),
    "maths": Script("mathjax@3.2.2", "es5/tex-svg-full.js", ("LICENSE",)),
}


def address(name: str, cache: Path, static: Path) -> str:
    """Copy a script into `static` and give its path there, or its CDN address if npm fails."""
    script = SCRIPTS[name]
    folder = cache / script.package.replace("/", "-")
    if not folder.is_dir():
        try:
            _fetch(script, folder)
        except (OSError, subprocess.SubprocessError, tarfile.TarError):
            print(f"npm could not fetch {script.package}, so pages will load it from a CDN")
            return f"https://cdn.jsdelivr.net/npm/{script.package}/{script.entry}"
    shutil.copytree(folder, static / name)
    return f"{name}/{script.entry}"


def _fetch(script: Script, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        command = ["npm", "pack", "--silent", "--fetch-retries=0", script.package]
        subprocess.run(command, cwd=scratch, check=True, capture_output=True, timeout=180)
        wanted = [f"package/{pattern}" for pattern in (script.entry, *script.companions)]
        with tarfile.open(next(Path(scratch).glob("*.tgz"))) as archive:
            members = [m for m in archive if any(fnmatch(m.name, pattern) for pattern in wanted)]
            archive.extractall(scratch, members, filter="data")
        Path(scratch, "package").rename(folder)


def settings(cache: Path, static: Path) -> dict[str, object]:
    """What Sphinx must be told of the scripts."""
    return {
        "nb_ipywidgets_js": {address("widgets", cache, static): {"defer": "defer"}},
        "mathjax_path": address("maths", cache, static),
    }
