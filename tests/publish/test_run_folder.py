"""A run that does not pass leaves the passed run before it, and is not mistaken for a pass."""

import shutil
import signal
import time

import psutil
import pytest

from helpers.publish.records.runs import Run
from helpers.publish.records.store import RunFolder

# What it does depends on a file, so that the code is the same in every run.
CODE = """import os, time
print("so far")
assert not os.path.exists("fail")
if os.path.exists("hang"):
    open("started", "w").close()
    time.sleep(200)
claim("size", "S.", size, equals(3))"""


@pytest.fixture(scope="module")
def passed_once(shared_casebook):
    shared_casebook.case("one", gpu=False, measure=CODE)
    assert shared_casebook("run").returncode == 0
    return shared_casebook


@pytest.fixture
def book(casebook, passed_once):
    """A casebook whose case has passed. `book.passed` is that run."""
    for folder in ("notebooks", "_build/runs"):
        shutil.copytree(passed_once.root / folder, casebook.root / folder)
    casebook.passed = (casebook.runs / "one.ipynb").read_bytes()
    return casebook


def stop_a_run(book, number):
    book.write("hang", "")
    process = book.start("run")
    while process.poll() is None and not (book.root / "started").exists():
        time.sleep(0.05)
    kernels = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    if number == signal.SIGKILL:
        for kernel in kernels:
            kernel.kill()
    process.communicate(timeout=60)
    (book.root / "hang").unlink()


def assert_not_taken_for_a_pass(book, ending):
    report = book("report")
    assert report.returncode == 1 and f"- one: **{ending}**" in report.stdout
    assert "1 held" not in report.stdout
    again = book("run", "--changed")
    assert again.returncode == 0 and "unchanged" not in again.stdout
    assert book("report").returncode == 0
    assert [path.name for path in book.runs.rglob("*") if path.is_file()] == ["one.ipynb"]


def test_failures_keep_the_passed_run_which_is_adopted_only_by_name(book):
    kept = book.runs / "last-passed/one.ipynb"
    assert "TIMED OUT" in book("run", "--timeout", "0.01").stdout
    assert book("record", book.runs).returncode == 2
    book.write("fail", "")
    result = book("run")
    assert result.returncode == 1 and f"is kept in {kept}" in result.stdout
    assert book.read("one").cells[-1].outputs[0].text == "so far\n"
    assert "its last run did not pass" in book("build").stderr

    refused = book("record", book.runs)
    assert refused.returncode == 2 and str(kept) in refused.stderr and not book.records.exists()
    assert book("record", kept).returncode == 0
    assert (book.records / "one.ipynb").read_bytes() == book.passed
    (book.root / "fail").unlink()
    assert_not_taken_for_a_pass(book, "failed")


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, "interrupted"), (signal.SIGKILL, "unfinished")]
)
def test_after_a_signal_the_folder_still_gives_its_passed_run(book, number, ending):
    stop_a_run(book, number)
    result = book("record", book.runs)
    assert result.returncode == 0 and "taking the one before" in result.stdout
    assert (book.records / "one.ipynb").read_bytes() == book.passed
    assert_not_taken_for_a_pass(book, ending)


def test_another_folder_keeps_its_passed_run_and_its_permissions(book):
    out = book.runs.rename(book.root / "my runs")
    (out / "one.ipynb").chmod(0o600)
    assert book("run", "--out", out, "-p", "size", "4").returncode == 1
    assert (out / "last-passed/one.ipynb").read_bytes() == book.passed
    assert [path.stat().st_mode & 0o777 for path in out.rglob("*.ipynb")] == [0o600, 0o600]
    assert not Run.read(out / "one.ipynb").passed


def test_a_run_that_the_build_makes_keeps_the_passed_run(book):
    book.case("one", gpu=False, measure="1 / 0")
    assert "ZeroDivisionError" in book("build").stderr
    assert (book.runs / "last-passed/one.ipynb").read_bytes() == book.passed


def test_a_first_run_that_never_ends_is_reported(casebook):
    def full_disk(folder):
        raise OSError("No space left on device")

    casebook.case("one")
    with pytest.raises(OSError, match="No space"):
        RunFolder(casebook.runs).add("one", full_disk)
    result = casebook("report")
    assert result.returncode == 1 and "- one: **unfinished**" in result.stdout


def test_changed_never_skips_a_case_whose_parameter_names_a_file(casebook):
    casebook.case("one", gpu=False, measure="claim('a', 'A.', open(label).read(), equals('good'))")
    for text, status in [("good", 0), ("bad", 1)]:
        casebook.write("data.txt", text)
        assert casebook("run", "--changed", "-p", "label", "data.txt").returncode == status
