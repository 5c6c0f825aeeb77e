"""A damaged cache and a full disk, neither of which says anything of a release."""

import errno
import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from helpers.checks.releases import installing, pip_client, storage
from helpers.checks.releases.calling import in_release
from helpers.checks.releases.installing import install
from helpers.checks.releases.launching import launch
from helpers.checks.releases.pip_client import NotInstallable
from helpers.checks.releases.storage import DiskFull, is_intact
from helpers.runtime.process import run_captured

CHECK = "import toy; assert toy.add(2, 1) == 3"
DAMAGE = {
    "missing": lambda folder: (folder / "toy/__init__.py").unlink(),
    "truncated": lambda folder: (folder / "toy/__init__.py").write_text(""),
    "one byte": lambda folder: replace(folder / "toy/__init__.py", "+", "-"),
    "script": lambda folder: replace(folder / "bin/toy-check", "main", "MAIN"),
    "added": lambda folder: (folder / "toy/extra.py").touch(),
    "no metadata": lambda folder: shutil.rmtree(next(folder.glob("*.dist-info"))),
    "empty record": lambda folder: next(folder.glob("*/RECORD")).write_text(""),
}


def replace(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_seen(kind, tmp_path):
    folder = shutil.copytree(install("toy", "1.1").folder, tmp_path / "copy")
    assert is_intact(folder)
    DAMAGE[kind](folder)
    assert not is_intact(folder)


def test_a_damaged_dependency_is_installed_again_or_else_refused(own_cache, monkeypatch, tmp_path):
    dependency = install("toy", "1.0").folders[1]
    before = contents(dependency)
    replace(dependency / "toy_dep/__init__.py", "True", "None")
    install("toy", "1.0")
    assert contents(dependency) == before
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert install("toy", "1.0").folders[1] == dependency
    (dependency / "toy_dep/__init__.py").unlink()
    with pytest.raises(NotInstallable, match="cached copy fails its check"):
        install("toy", "1.0")


def test_bytecode_that_was_cut_short_is_compiled_again(own_cache):
    release, command = install("toy", "1.1"), [sys.executable, "-c", CHECK]
    launch(release, command)
    (compiled,) = release.folder.rglob("*.pyc")
    compiled.write_bytes(compiled.read_bytes()[:40])
    assert launch(release, command).ended.status == 0


def test_an_entry_with_pips_own_record_serves_offline(own_cache, monkeypatch, tmp_path):
    """Earlier caches have such entries, and plans with fewer fields."""
    with monkeypatch.context() as earlier:
        earlier.setattr(storage, "write_record", lambda folder: None)
        folder = install("toy", "1.1").folder
    (file,) = own_cache.glob("*/plans/*/*.json")
    plan = json.loads(file.read_text())
    file.write_text(json.dumps({key: plan[key] for key in ("parts", "beside")} | {"sources": ""}))
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert install("toy", "1.1").folder == folder
    DAMAGE["script"](folder)
    assert not is_intact(folder)


def test_a_cached_plan_that_holds_another_version_is_not_used(own_cache):
    install("toy", "1.2")
    (plans,) = own_cache.glob("*/plans")
    (plans / "toy-1.2").rename(plans / "toy-1.1")
    assert install("toy", "1.1").version == "1.1"


def test_pip_running_out_of_room_stops_the_search(casebook, shelf, own_cache, monkeypatch):
    def limited(command, variables):
        return run_captured(["sh", "-c", 'ulimit -f 200; exec "$@"', "sh", *command], variables)

    for version, padding in [("1.0", 0), ("1.1", 500_000)]:
        shelf.write_wheel(Path("wheels"), "toy", version, "#" * padding)
    monkeypatch.setenv("PIP_FIND_LINKS", "wheels")
    with monkeypatch.context() as full:
        full.setattr(pip_client, "run_captured", limited)
        done = casebook("toy 1.1 1.0", code="import toy")
    assert done.status == 2 and "a disk is full" in done.err and "File too large" in done.err
    assert is_intact(install("toy", "1.1").folder)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    "options, write",
    [
        ("", "open('/dev/full', 'wb', 0).write(b'x')"),
        ("", "os.execvp('sh', ['sh', '-c', 'ulimit -f 0; head -c 1 /dev/zero > big'])"),
        ("--output", f"print(OSError({errno.EDQUOT}, os.strerror({errno.EDQUOT})))"),
    ],
)
def test_the_command_running_out_of_room_stops_the_search(casebook, options, write):
    code = f"import os, toy; 'toy-1.1' in toy.__file__ and {write}; {CHECK}"
    done = casebook(f"toy 1.0 1.2 {options}", code=code)
    assert (done.status, done.out) == (2, "") and "a disk is full" in done.err


def test_a_full_disk_is_found_when_nothing_says_so(monkeypatch, own_cache):
    def silent():
        import toy

        raise SystemExit(toy.add(1, 0))

    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    install("toy", "1.1")
    with monkeypatch.context() as full, pytest.raises(DiskFull, match="No space left"):
        full.setattr(tempfile, "TemporaryFile", no_room)
        in_release("toy", "1.1", silent)
    monkeypatch.setattr(installing, "write_json", no_room)
    with pytest.raises(DiskFull, match="cache"):
        install("toy", "1.2")
