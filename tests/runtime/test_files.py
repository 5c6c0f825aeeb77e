"""Atomic writes, with unnamed files and on a filesystem that has none."""

import os
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.runtime import files
from helpers.runtime.files import ACL, atomic_file, atomic_folder

KILLED = """
import os, pathlib, sys
from helpers.runtime import files
if sys.argv[2] == "named":
    files._open_unnamed = lambda folder: None
with files.atomic_file(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(params=["unnamed", "named"])
def kind(request, monkeypatch, tmp_path):
    if request.param == "named":
        monkeypatch.setattr(files, "_open_unnamed", lambda folder: None)
    elif (descriptor := files._open_unnamed(tmp_path)) is None:
        pytest.skip("this filesystem has no unnamed files")
    else:
        os.close(descriptor)
    return request.param


def write(path, content=b"new"):
    with atomic_file(path) as file:
        file.write(content)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_killed_writer_leaves_the_old_file_and_no_lasting_draft(kind, tmp_path):
    write(path := tmp_path / "a [1].trace", b"old")
    assert subprocess.run([sys.executable, "-c", KILLED, path, kind]).returncode == -9
    assert path.read_bytes() == b"old"
    assert len(os.listdir(tmp_path)) == (1 if kind == "unnamed" else 2)
    write(path)
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == b"new"


def test_a_failed_writer_leaves_only_the_old_file(kind, tmp_path):
    write(path := tmp_path / ("é" * 127), b"old")
    with pytest.raises(KeyboardInterrupt), atomic_file(path):
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == b"old"


def test_concurrent_writers_do_not_harm_each_other(kind, tmp_path):
    path = tmp_path / "a"
    with atomic_file(path) as slow, ThreadPoolExecutor(4) as pool:
        slow.write(b"slow")
        list(pool.map(write, [path] * 100))
    assert os.listdir(tmp_path) == ["a"] and path.read_bytes() == b"slow"


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o666])
def test_permissions_are_kept_and_others_cannot_reach_the_draft(kind, tmp_path, wanted):
    (plain := tmp_path / "plain").touch()
    write(path := tmp_path / "a")
    assert mode(path) == mode(plain)
    path.chmod(wanted)
    with atomic_file(path):
        assert all(mode(draft) == 0o700 for draft in set(tmp_path.iterdir()) - {path, plain})
    assert mode(path) == wanted


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_is_kept_or_else_the_new_group_gains_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    write(path := tmp_path / "a")
    path.chmod(0o664)
    os.chown(path, 1234, 5678)
    write(path)
    assert (path.stat().st_uid, path.stat().st_gid, mode(path)) == (1234, 5678, 0o664)
    monkeypatch.setattr(os, "chown", refuse)
    write(path)
    assert mode(path) == 0o644


def test_an_acl_is_kept(kind, tmp_path):
    """Its mask shows as the mode's group bits, so the mode alone would let the group read."""
    entries = [(0x01, 6, -1), (0x02, 4, os.getuid()), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    write(path := tmp_path / "a")
    try:
        os.setxattr(path, ACL, acl)
    except (OSError, AttributeError):
        pytest.skip("this filesystem has no ACLs")
    write(path)
    assert os.getxattr(path, ACL) == acl


def test_a_folder_appears_whole_with_the_permissions_of_the_empty_one(tmp_path):
    (folder := tmp_path / "export").mkdir(mode=0o700)
    (tmp_path / ".export.partial-killed/files").mkdir(parents=True)
    with atomic_folder(folder) as draft:
        (draft / "weights").touch()
        assert not os.listdir(folder)
    assert os.listdir(tmp_path) == ["export"] and os.listdir(folder) == ["weights"]
    assert mode(folder) == 0o700
