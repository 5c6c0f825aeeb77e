"""Atomic writes: a reader sees the old file or folder or the new one, never part of either."""

import errno
import fcntl
import glob
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import BinaryIO

ACL = "system.posix_acl_access"
OPEN_FILES = Path("/proc/self/fd")


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path`, with the old file's permissions, if the block succeeds.

    A symlink is written through. Where the filesystem allows, the file has no name until it is
    complete, so a killed writer leaves nothing. Elsewhere it is written in `scratch_beside`.
    """
    target = Path(os.path.realpath(path))
    _remove_abandoned(target)
    unnamed = _open_unnamed(target.parent)
    if unnamed is None:
        with scratch_beside(target) as scratch, open(scratch / "draft", "w+b") as file:
            yield file
            _finish(file, target)
            os.replace(scratch / "draft", target)
        return
    with open(unnamed, "w+b") as file:
        yield file
        _finish(file, target)
        with scratch_beside(target) as scratch:  # a link cannot replace a file, but a rename can
            # Only with a dir_fd does Python follow the link. The path is absolute, so any will do.
            os.link(OPEN_FILES / str(unnamed), scratch / "draft", src_dir_fd=unnamed)
            os.replace(scratch / "draft", target)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Make a folder that becomes `path` if the block succeeds. An empty one there is replaced."""
    target = Path(os.path.realpath(path))
    with scratch_beside(target) as draft:
        yield draft
        _copy_permissions(target, draft)
        draft.replace(target)


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """Make an empty temporary folder, from which a rename can reach `target`.

    It lies in a private folder with a lock. If its owner is killed, the lock is released, and the
    next writer of `target` removes both.
    """
    _remove_abandoned(target)
    while True:
        scratch = Path(mkdtemp(prefix=_prefix(target), dir=target.parent))
        try:
            lock = os.open(scratch / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:  # another writer took it for abandoned before it was locked
            continue
        try:
            with suppress(OSError):  # on a filesystem without locks, nobody can remove it either
                fcntl.flock(lock, fcntl.LOCK_EX)
            if os.fstat(lock).st_nlink and (scratch / "lock").exists():
                (scratch / "files").mkdir()
                yield scratch / "files"
                return
        finally:
            os.close(lock)  # first, since NFS cannot remove a folder with an open file
            shutil.rmtree(scratch, ignore_errors=True)


def _prefix(target: Path) -> str:
    return f".{target.name[:50]}.partial-"  # cut so that the name stays within 255 bytes


def _remove_abandoned(target: Path) -> None:
    for scratch in target.parent.glob(f"{glob.escape(_prefix(target))}*"):
        if scratch.is_symlink():
            continue
        # An error means that its writer is alive, or that it is another user's.
        with suppress(OSError), open(scratch / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(scratch, ignore_errors=True)


def _open_unnamed(folder: Path) -> int | None:
    """Return the descriptor of a new file with no name, or None where there can be none."""
    if not (hasattr(os, "O_TMPFILE") and OPEN_FILES.is_dir()):
        return None
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):  # as on NFS
            return None
        raise


def _finish(file: BinaryIO, target: Path) -> None:
    file.flush()
    _copy_permissions(target, file.fileno())
    os.fsync(file.fileno())


def _copy_permissions(old: Path, new: Path | int) -> None:
    """Give `new` the owner, group, ACL and mode of `old`, if that exists."""
    try:
        status = old.stat()
    except FileNotFoundError:
        return
    mode = stat.S_IMODE(status.st_mode)
    with suppress(OSError):  # only root may
        os.chown(new, status.st_uid, -1)
    with suppress(OSError):  # only a member may
        os.chown(new, -1, status.st_gid)
    if os.stat(new).st_gid != status.st_gid:  # so another group gets no more than anyone does
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if hasattr(os, "getxattr"):
        with suppress(OSError):  # it has none
            os.removexattr(new, ACL)  # the one that it inherited from its folder
        with suppress(OSError):
            os.setxattr(new, ACL, os.getxattr(old, ACL))
    if stat.S_IMODE(os.stat(new).st_mode) != mode:  # some mounts fix the mode, and refuse chmod
        os.chmod(new, mode)
