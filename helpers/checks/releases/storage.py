"""The cache of releases. An entry appears by one rename, so it is whole or it is absent."""

import hashlib
import json
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from helpers.checks.releases.integrity import is_intact, write_record
from helpers.runtime.errors import InputError
from helpers.runtime.files import atomic_file, scratch_beside

VARIABLE = "CASEBOOK_RELEASES"
FORMAT = 1


def cache_folder() -> Path:
    """Interpreters that cannot share compiled code get a folder each."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get(VARIABLE) or usual / "kernel-casebook" / "releases")
    python = f"{sys.implementation.cache_tag}{sys.abiflags}-{sysconfig.get_platform()}"
    root = root.expanduser().resolve()
    if os.pathsep in str(root):
        raise InputError(
            f"{root} cannot go on PYTHONPATH, as it holds {os.pathsep!r}; set {VARIABLE}"
        )
    return root / f"v{FORMAT}-{python}"


def made_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Have `fill` make a distribution's folder, unless it is intact or another process makes it."""
    if is_intact(folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if is_intact(folder):
            return
        with scratch_beside(folder) as scratch:
            fill(scratch / "new")
            write_record(scratch / "new")
            if folder.exists():
                folder.rename(scratch / "damaged")
            (scratch / "new").rename(folder)


def remember(path: Path, value: Any) -> None:
    """Save a value as JSON, unless the file already holds it."""
    if recall(path) != value:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            file.write(json.dumps(value, indent=1).encode())


def digest(value: Any) -> str:
    """Return a short hash of a value. Settings are kept only so, as they may hold a password."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def recall(path: Path) -> Any:
    """None if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
