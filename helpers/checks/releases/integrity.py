"""Check a cached distribution against the hashes in its RECORD."""

import csv
import hashlib
import os
import sys
from base64 import urlsafe_b64encode
from io import BytesIO
from pathlib import Path

IMPORTABLE = (".py", ".so", ".pth")


def write_record(folder: Path) -> None:
    """List every file with its hash. pip copies a wheel's own RECORD without checking it."""
    record = _record(folder)
    rows = [
        (name, "", "") if path == record else (name, _hash(path), path.stat().st_size)
        for name, path in sorted(_files(folder).items())
    ]
    with record.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def is_intact(folder: Path) -> bool:
    """Return whether no file is missing or changed, and no module has been added."""
    record = _record(folder)
    try:
        with record.open(encoding="utf-8", newline="") as file:
            # A RECORD that is still pip's own has ../../bin/tool for bin/tool.
            listed = {name.replace("../", ""): digest for name, digest, _ in csv.reader(file)}
        unchanged = all(
            _matches(folder / name, digest)
            for name, digest in listed.items()
            if "__pycache__" not in name and folder / name != record
        )
    except (OSError, ValueError, csv.Error):
        return False
    added = _files(folder).keys() - listed.keys()
    return bool(listed) and unchanged and not any(name.endswith(IMPORTABLE) for name in added)


def _matches(path: Path, digest: str) -> bool:
    if _hash(path) == digest:
        return True
    if path.parent.name != "bin":
        return False
    # pip's own RECORD has the hash of a script from before we replaced its first line.
    as_installed = f"#!{sys.executable}\n".encode() + path.read_bytes().partition(b"\n")[2]
    return _hash(as_installed) == digest


def _record(folder: Path) -> Path:
    return next(folder.glob("*.dist-info/RECORD"), folder / "RECORD")  # an .egg-info has none


def _files(folder: Path) -> dict[str, Path]:
    """Return each file by its relative name, apart from the bytecode that Python adds."""
    found: dict[str, Path] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        inside = Path(parent).relative_to(folder)
        found |= {(inside / name).as_posix(): Path(parent, name) for name in names}
    return found


def _hash(content: Path | bytes) -> str:
    with content.open("rb") if isinstance(content, Path) else BytesIO(content) as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    return "sha256=" + urlsafe_b64encode(digest).decode().rstrip("=")
