"""The cache of releases on disk, and the two ways in which a disk can fail a search.

An entry appears by one rename, and is checked against the hashes in its RECORD before each use.
A full disk raises `DiskFull`, so that it is never taken for a property of a release.
"""

import csv
import errno
import hashlib
import json
import os
import re
import signal
import sys
import sysconfig
import tempfile
from base64 import urlsafe_b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs.unix import Unix

from helpers.runtime.errors import InputError
from helpers.runtime.files import atomic_file, atomic_folder, scratch_beside
from helpers.runtime.process import Ended

VARIABLE = "CASEBOOK_RELEASES"
FORMAT = 1
IMPORTABLE = (".py", ".so", ".pth")
DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# "File too large" alone could be a library's own message, so it needs its context.
DISK_FULL_MESSAGE = re.compile(
    r"No space left on device|(?:Disk|Disc) quota exceeded|File size limit exceeded"
    r"|\[Errno 27\] File too large|File too large \(os error 27\)|write error: File too large"
)
HEADROOM = 16_384  # bytes


def cache_folder() -> Path:
    """Return the cache's folder. Interpreters that cannot share compiled code get one each."""
    default = Unix("kernel-casebook").user_cache_path / "releases"  # ~/.cache on macOS too
    root = Path(os.environ.get(VARIABLE) or default)
    python = f"{sys.implementation.cache_tag}{sys.abiflags}-{sysconfig.get_platform()}"
    root = root.expanduser().resolve()
    if os.pathsep in str(root):
        raise InputError(
            f"{root} cannot go on PYTHONPATH, as it holds {os.pathsep!r}; set {VARIABLE}"
        )
    return root / f"v{FORMAT}-{python}"


def create_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Have `fill` write a distribution into an empty folder, unless an intact copy is there."""
    if is_intact(folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if is_intact(folder):
            return
        with scratch_beside(folder) as trash, atomic_folder(folder) as draft:
            fill(draft)
            write_record(draft)
            if folder.exists():
                folder.rename(trash / "damaged")


def write_json(path: Path, value: Any) -> None:
    """Save a value as JSON, unless the file already holds it."""
    if read_json(path) != value:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            file.write(json.dumps(value, indent=1).encode())


def short_hash(value: Any) -> str:
    """Return a short hash of a value. Settings are kept only so, as they may hold a password."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def read_json(path: Path) -> Any:
    """Return a file's value, or None if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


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


class DiskFull(InputError):
    """A write failed for lack of room."""

    @classmethod
    def because(cls, cause: str) -> "DiskFull":
        return cls(f"a disk is full or a quota is reached, so free some space and retry: {cause}")


def check_output_for_disk_full(writer: str, text: str, places: str) -> None:
    """Raise if a program's output says that it ran out of room."""
    if found := DISK_FULL_MESSAGE.search(text):
        raise DiskFull.because(f"{writer} reported {found[0]!r}; check {places}")


def check_exit_for_disk_full(writer: str, ended: Ended, places: str) -> None:
    """Raise if a program failed for lack of room. `places` says where it writes."""
    if ended.status in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ):
        raise DiskFull.because(f"{writer} passed the file size limit")
    if ended.status != 0:
        check_output_for_disk_full(writer, ended.stderr + ended.stdout, places)


def check_free_space(folder: Path) -> None:
    """Raise if a folder has no room left. Not every program says why its write failed."""
    # Any other error, as for a read-only folder, says nothing of room.
    with suppress(OSError), reporting_disk_full(folder), tempfile.TemporaryFile(dir=folder) as file:
        file.write(os.urandom(HEADROOM))  # zeros could be compressed to nothing


@contextmanager
def reporting_disk_full(folder: Path) -> Iterator[None]:
    """Turn a lack of room in the block into a `DiskFull` that names the folder."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL_ERRORS:
            raise DiskFull.because(f"{folder}: {error.strerror}") from None
        raise


@contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    """Make a temporary folder, and check afterwards that what was written there had room."""
    try:
        parent = Path(tempfile.gettempdir())
    except FileNotFoundError as error:  # Python could write to none of its candidates
        raise DiskFull.because(str(error.strerror)) from None
    with reporting_disk_full(parent), tempfile.TemporaryDirectory(prefix=prefix) as folder:
        yield Path(folder)
        check_free_space(parent)
