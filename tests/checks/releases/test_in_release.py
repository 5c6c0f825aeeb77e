"""Installing a release, the cache, and calling a function under it."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import packaging
import psutil
import pytest

from helpers.checks.releases.calling import in_release, in_releases
from helpers.checks.releases.installing import install
from helpers.checks.releases.storage import cache_folder, create_once
from helpers.runtime.errors import Failure, InputError
from helpers.runtime.process import run_captured


def add(a, b):
    import toy

    print("what it prints is not its result")
    return toy.add(a, b)


def twice(a):
    return add(a, a)


def origins():
    import packaging
    import toy

    return toy.toy_dep.OLD, packaging.__file__


def test_a_function_runs_under_each_release():
    found = in_releases("toy", ["1.1", "1.2", "2.0"], twice, 3, using=[add])
    assert found == {"1.1": 6, "1.2": 0, "2.0": 9} and "toy" not in sys.modules


def test_a_release_brings_only_what_this_environment_lacks():
    assert in_release("toy", "1.0", origins) == [True, packaging.__file__]
    assert install("toy", "1.0").brought == {"toy-dep": "1.0"}


def test_a_call_that_says_nothing_of_the_release_is_an_error():
    def idle():
        return 1

    with pytest.raises(InputError, match=r"never imported toy 1\.1"):
        in_release("toy", "1.1", idle)
    with pytest.raises(Failure, match="does not import here: RuntimeError: broken release"):
        in_release("toy", "1.10", add, 1, 2)
    with pytest.raises(Failure, match="TypeError"):
        in_release("toy", "1.1", add, 1, "2")
    with pytest.raises(InputError, match="as a string"):
        in_release("toy", 1.10, add, 1, 2)
    with pytest.raises(InputError, match="must be JSON"):
        in_release("toy", "1.1", add, {1}, 2)


def test_pips_file_chooses_the_source_but_not_the_destination(shelf, tmp_path, monkeypatch):
    """The release stands in for a package that is installed here, and is later built again."""

    def value():
        import einops

        return einops.VALUE

    (project := tmp_path / "index/einops").mkdir(parents=True)
    (project / "index.html").write_text('<a href="einops-0.1-py3-none-any.whl">einops</a>')
    lines = [f"{name} = {project.parent.as_uri()}" for name in ("index-url", "extra-index-url")]
    lines += [f"{name} = {tmp_path}/wrong" for name in ("target", "prefix", "root")]
    Path("pip.conf").write_text("\n".join(["[install]", "user = true", *lines]))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.delenv("PIP_NO_INDEX")
    for number in (1, 22):
        shelf.write_wheel(project, "einops", "0.1", f"VALUE = {number}")
        assert in_release("einops", "0.1", value) == number
    assert not (tmp_path / "wrong").exists()


def test_a_constraint_applies_to_a_release_that_is_already_cached(monkeypatch):
    Path("pins.txt").write_text("toy<2")
    monkeypatch.setenv("PIP_CONSTRAINT", "pins.txt")
    install("toy", "1.1")
    Path("pins.txt").write_text("toy==2.0")
    with pytest.raises(InputError, match=r"\(constraint\) toy==2\.0"):
        install("toy", "1.1")


def test_the_cache_is_where_the_manual_says(monkeypatch, tmp_path):
    monkeypatch.delenv("CASEBOOK_RELEASES")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder().parent == tmp_path / ".cache/kernel-casebook/releases"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert cache_folder().parent == tmp_path / "other/kernel-casebook/releases"


def test_an_interrupted_entry_never_appears_and_competitors_make_it_once(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    def fill(folder):
        fills.append(folder)
        (folder / "whole").touch()

    def competitor(_):
        together.wait()
        create_once(entry, fill)
        return sorted(os.listdir(entry))

    entry, fills, together = tmp_path / "entry", [], threading.Barrier(4)
    with pytest.raises(KeyboardInterrupt):
        create_once(entry, interrupted)
    assert not entry.exists()
    (tmp_path / ".entry.partial-left-by-a-kill").mkdir()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(competitor, range(4))) == [["RECORD", "whole"]] * 4
    assert len(fills) == 1 and not list(tmp_path.glob("*partial*"))


def test_a_child_that_outlives_the_command_is_not_waited_for():
    ended = run_captured(["sh", "-c", "sleep 600 & echo $!"], os.environ)
    psutil.Process(int(ended.stdout)).kill()
    assert ended.status == 0


def test_a_time_out_ends_the_commands_children():
    ended = run_captured(["sh", "-c", "sleep 600 & echo $!; wait"], os.environ, timeout=0.5)
    assert str(ended) == "timed out"
    for pid in map(int, ended.stdout.split()):
        try:
            child = psutil.Process(pid)
            psutil.wait_procs([child], timeout=0.5)
            assert child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            pass
