"""`casebook bisect`, on the releases of `toy` in conftest.py."""

import json
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

from helpers.checks.releases.installing import install
from helpers.checks.releases.launching import launch

CHECK = "import toy; assert toy.add(2, 1) == 3"
PRINT = "import toy; print(toy.add(2, 1))"


@pytest.mark.parametrize("ends", ["1.0 1.2", "1.2.0 v1.0"])
def test_it_finds_the_change_from_either_end_and_installs_nothing_here(casebook, ends):
    done = casebook(f"Toy {ends}", code=CHECK)
    assert done.status == 0
    assert done.out.splitlines() == [
        "The result changes at toy 1.2.",
        "  1.1  exit 0",
        "  1.2  exit 1 (AssertionError)",
        "Compared 3 of 3 releases.",
    ]
    assert done.err.endswith("[2 in doubt] 1.1: exit 0\n")
    assert not find_spec("toy") and not find_spec("toy_dep")


def test_pre_releases_are_tried_when_asked_for(casebook):
    assert "changes at toy 1.2rc1." in casebook("toy 1.1 1.2 --pre", code=CHECK).out


def test_skipped_releases_leave_a_range_and_say_why(casebook):
    done = casebook("toy 1.2 2.0 --output", code=PRINT)
    assert done.status == 1 and "changes at one of toy 1.9, 1.10 or 2.0." in done.out
    assert "1.9   skipped: cannot be installed" in done.out and "toy-dep==99" in done.out
    assert "1.10  skipped: does not import: RuntimeError: broken release" in done.out


def test_a_third_result_is_pointed_out_and_all_follows_it(casebook):
    first = casebook("toy 1.1 2.0 --output", code=PRINT)
    assert first.status == 0 and "at toy 1.2." in first.out and "further change" in first.out
    found = json.loads(casebook("toy 2.0 1.1 --output --all --json", code=PRINT).out)
    assert found["changes"] == [
        {"before": "1.1", "after": "1.2", "skipped": []},
        {"before": "1.2", "after": "2.0", "skipped": ["1.9", "1.10"]},
    ]
    assert found["trials"]["2.0"]["output"] == "2\n" and found["notes"] == []


def test_a_broken_import_is_the_result_if_the_bad_end_has_it(casebook):
    done = casebook("toy 2.0 1.10", code="import toy")
    assert done.status == 0 and "changes at toy 2.0." in done.out and "does not import" in done.out


def test_the_command_can_skip_a_release(casebook):
    code = f"import sys, toy; 'toy-1.1' in toy.__file__ and sys.exit(125); {CHECK}"
    done = casebook("toy 1.0 1.2", code=code)
    assert done.status == 1 and "one of toy 1.1 or 1.2" in done.out
    assert "may be a dependency: toy-dep (1.0 to yours)" in done.out


def test_an_installed_package_that_breaks_a_release_is_hidden_from_it(casebook):
    done = casebook("toy 2.1 2.0", code=CHECK)
    assert done.status == 0 and "2.1  exit 0; with psutil hidden" in done.out


def test_any_command_meets_the_release_and_not_a_checkout_beside_it(casebook, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("toy.py").write_text("def add(a, b): return 3")
    Path("test_toy.py").write_text(f"def test_add(): {CHECK}")
    for command in (
        ["toy-check"],
        ["pytest", "-q", "--", "test_toy.py"],
        ["sh", "-c", "toy-check"],
    ):
        assert "changes at toy 1.2." in casebook("toy 1.1 1.2", *command).out, command


def test_a_crash_is_a_result_and_arguments_arrive_as_they_were_given(casebook):
    code = "import os, sys, toy; print(sys.argv[1:]); toy.add(2, 1) == 3 or os.kill(os.getpid(), 9)"
    done = casebook("toy 1.1 1.2 --output", "python", "-uc", code, "--", "$HOME; é", "--all")
    assert "1.2  killed by signal 9" in done.out and "['--', '$HOME; é', '--all']" in done.out


def test_output_that_varies_is_refused_until_its_steady_part_is_chosen(casebook):
    code = "import os, toy; print(os.urandom(8).hex(), f'sum={toy.add(2, 1)}')"
    done = casebook("toy 1.0 1.2 --output", code=code)
    assert done.status == 2 and "output differs between two runs" in done.err and not done.out
    assert "1.2  exit 0, printed 1" in casebook(r"toy 1.0 1.2 --match sum=(\d)", code=code).out


def test_repeats_catch_a_command_that_fails_every_other_time(casebook):
    code = "import os, toy; os.rmdir('a') if os.path.isdir('a') else (os.mkdir('a'), 1 / 0)"
    assert "result differs between two runs" in casebook("toy 1.1 1.2 --repeat 2", code=code).err


def test_two_ways_of_failing_are_told_apart(casebook):
    code = "import toy; hasattr(toy, 'toy_dep') or {3: lambda: 1 / 0}[toy.add(2, 1)]()"
    done = casebook("toy 1.0 1.2", code=code)
    assert "1.1 fails with ZeroDivisionError and 1.2 with KeyError" in done.out


def test_a_command_that_only_reads_the_releases_files_is_bisected_with_a_caution(casebook):
    code = "from importlib.metadata import version; assert version('toy') == '1.1'"
    done = casebook("toy 1.1 1.2", code=code)
    assert "changes at toy 1.2." in done.out and "never seen to import toy" in done.out


def test_a_result_that_varies_is_not_blamed_on_a_release_that_python_cannot_see(casebook):
    code = "import os; os.mkdir('only once')"
    done = casebook("toy 1.1 1.2", "python", "-I", "-c", code)
    assert done.status == 2 and "never imported toy" in done.err


def test_an_editable_install_does_not_supply_a_submodule_that_a_release_lacks(tmp_path):
    from setuptools.command.editable_wheel import _finder_template

    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "added_later.py").touch()
    Path("__editable___toy.py").write_text(_finder_template("toy", {"toy": str(checkout)}, {}))
    Path("toy.pth").write_text("import __editable___toy; __editable___toy.install()")
    site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": tmp_path}))
    site.mkdir(parents=True)
    for name in ("__editable___toy.py", "toy.pth"):
        Path(name).rename(site / name)
    command = [sys._base_executable, "-c", "import toy.added_later"]  # a venv has no user site
    run = launch(install("toy", "1.1"), command, variables={"PYTHONUSERBASE": str(tmp_path)})
    assert "No module named 'toy.added_later'" in run.ended.stderr


def test_cached_releases_serve_when_pip_finds_nothing(casebook, monkeypatch, tmp_path):
    casebook("toy 1.1 1.2", code=CHECK)
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri())
    done = casebook("toy 1.1 1.2", code=CHECK)
    assert "changes at toy 1.2." in done.out and "last list was used" in done.out


@pytest.mark.parametrize(
    "words, command, message",
    [
        ("toy 1.0 1.1", ["python", "-c", CHECK], "same result (exit 0), so there is no change"),
        ("toy 1.1 1.2", ["python", "-c", PRINT], "their output differs, which --output"),
        ("toy 1.1 1.2 --match absent", ["python", "-c", PRINT], "--match found nothing"),
        ("toy 1.1 1.2", ["python", "-c", "import toy; print(toy.__file__)"], "no change"),
        ("toy 1.1 1.2", ["python", "-c", "pass"], "never imported toy (exit 0)"),
        ("toy 1.1 1.2", ["python", "-I", "-c", CHECK], "never imported toy (exit 1: Module"),
        ("toy 1.1 1.2", ["python", "absent.py"], "can't open file"),
        ("toy 1.1 1.2", ["python check.py"], "give the command as separate words"),
        ("toy 1.5 1.1", ["true"], "no release 1.5 of toy; the nearest are 1.2rc1, 1.2, 1.9, 1.10"),
        ("toy 1.9 1.1", ["true"], "1.9, an end of the search: cannot be installed"),
        ("toy 1.10 1.1", ["python", "-c", CHECK], "1.10 does not import here"),
        ("absent 1.0 1.1", ["true"], "pip lists no release of absent"),
        ("toy 1.1 1.1.0", ["true"], "are the same release"),
        ("toy 1.1 newest", ["true"], "'newest' is not a version"),
        ("toy==1.1 1.1 1.2", ["true"], "give the package's name alone"),
        ("../toy 1.1 1.2", ["true"], "is not the name of a package"),
        ("toy 1.1 1.2 --match (", ["true"], "is not a regular expression"),
        ("toy 1.1 1.2", [], "give the command after `--`"),
        ("toy 1.1 1.2 python check.py", [], "put `--` before the command"),
    ],
)
def test_bad_input_is_named(casebook, words, command, message):
    done = casebook(words, *command)
    assert (done.status, done.out) == (2, "") and message in done.err.splitlines()[-1]
