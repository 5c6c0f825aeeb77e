"""The cache of releases. An entry appears by one rename, so it is whole or it is absent."""

import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from tempfile import NamedTemporaryFile, mkdtemp
from typing import Any

from filelock import FileLock

VARIABLE = "CASEBOOK_RELEASES"
FORMAT = 1


def cache_folder() -> Path:
    """Interpreters that cannot share compiled code get a folder each."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get(VARIABLE) or usual / "kernel-casebook" / "releases")
    python = f"{sys.implementation.cache_tag}{sys.abiflags}-{sysconfig.get_platform()}"
    return root.expanduser().resolve() / f"v{FORMAT}-{python}"


def made_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Have `fill` make the folder, unless it is there or another process is making it."""
    if folder.is_dir():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.is_dir():
            return
        for abandoned in folder.parent.glob(f".{folder.name}.partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        partial = Path(mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
        try:
            fill(partial / "files")
            (partial / "files").rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def remember(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=path.parent, prefix=".", delete=False) as file:
        json.dump(value, file, indent=1)
    os.chmod(file.name, 0o644)
    os.replace(file.name, path)


def recall(path: Path) -> Any:
    """None if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
