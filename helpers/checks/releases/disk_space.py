"""Recognise a full disk or quota, which must never be taken for a property of a release."""

import errno
import os
import re
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from helpers.runtime.errors import InputError
from helpers.runtime.process import Ended

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# "File too large" alone could be a library's own message, so it needs its context.
MESSAGE = re.compile(
    r"No space left on device|(?:Disk|Disc) quota exceeded|File size limit exceeded"
    r"|\[Errno 27\] File too large|File too large \(os error 27\)|write error: File too large"
)
HEADROOM = 16_384  # bytes


class DiskFull(InputError):
    """A write failed for lack of room."""

    @classmethod
    def because(cls, cause: str) -> "DiskFull":
        return cls(f"a disk is full or a quota is reached, so free some space and retry: {cause}")


def check_output(writer: str, text: str, places: str) -> None:
    """Raise if a program's output says that it ran out of room."""
    if found := MESSAGE.search(text):
        raise DiskFull.because(f"{writer} reported {found[0]!r}; check {places}")


def check_failure(writer: str, ended: Ended, places: str) -> None:
    """Raise if a program failed for lack of room. `places` says where it writes."""
    if ended.status in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ):
        raise DiskFull.because(f"{writer} passed the file size limit")
    if ended.status != 0:
        check_output(writer, ended.stderr + ended.stdout, places)


def check_room(folder: Path) -> None:
    """Raise if a folder has no room left. Not every program says why its write failed."""
    # Any other error, as for a read-only folder, says nothing of room.
    with suppress(OSError), naming(folder), tempfile.TemporaryFile(dir=folder) as file:
        file.write(os.urandom(HEADROOM))  # zeros could be compressed to nothing


@contextmanager
def naming(folder: Path) -> Iterator[None]:
    """Turn a lack of room in the block into a `DiskFull` that names the folder."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise DiskFull.because(f"{folder}: {error.strerror}") from None
        raise


@contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    """Make a temporary folder, and check afterwards that what was written there had room."""
    try:
        parent = Path(tempfile.gettempdir())
    except FileNotFoundError as error:  # Python could write to none of its candidates
        raise DiskFull.because(str(error.strerror)) from None
    with naming(parent), tempfile.TemporaryDirectory(prefix=prefix) as folder:
        yield Path(folder)
        check_room(parent)
