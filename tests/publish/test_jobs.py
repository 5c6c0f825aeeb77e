"""`casebook run` with --jobs, --changed and --rerun."""

import json
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import nbformat
import psutil
import pytest

from helpers.publish.project import Project
from helpers.publish.run.schedule import Turn, Turns, run_all
from helpers.runtime.usage import RUN_FOLDER

# Each waits until the other has started, which it can only do if they run side by side.
MEET = """import os, time
from helpers.performance.exclusive import alone
def log(word):
    with open("log", "a") as file:
        file.write(word + " ")
open("{me}", "w").close()
while not os.path.exists("{other}"):
    time.sleep(0.05)
"""


def test_cases_run_side_by_side_but_none_works_while_another_times(casebook):
    busy = {f"busy{n}": "log('b(')\ntime.sleep(0.2)\nlog('b)')" for n in range(6)}
    timed = "time.sleep(0.1)\nalone()\nlog('a(')\ntime.sleep(0.6)\nlog('a)')"
    casebook.case("a", meet=MEET.format(me="a", other="b"), timed=timed, again=timed)
    casebook.case("b", meet=MEET.format(me="b", other="a"), **busy)
    result = casebook("run", "--jobs", "2", "--timeout", "120")
    assert result.returncode == 0, result.stdout
    log = (casebook.root / "log").read_text()
    assert log.count("a( a)") == 2 and log.count("b( b)") == 6
    assert log.index("a(") < log.rindex("b(")
    assert casebook.read("b").metadata.casebook.environment.python


def test_a_timeout_or_a_crash_while_alone_frees_the_others(casebook, time_runs_out):
    take = "from helpers.performance.exclusive import alone\nalone()\nimport os, time\n"
    casebook.case("a", hang=take + time_runs_out + "time.sleep(200)")
    casebook.case("b", crash=take + "os._exit(9)")
    casebook.case("c", fine=take)
    result = casebook("run", "--jobs", "3", "--timeout", "0.1")
    for ending in ("a: TIMED OUT", "b: FAILED: cell crash: the kernel died", "c: passed"):
        assert ending in result.stdout


def test_waiting_for_another_case_does_not_count_as_time_taken(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("helpers.publish.run.schedule.time", clock)
    turn, while_waiting = Turn(None, tmp_path), []

    def wait_for(ready):
        clock.now += 100
        while_waiting.append(turn.seconds())

    monkeypatch.setattr(turn._turns.changed, "wait_for", wait_for)
    clock.now += 5
    turn.next_cell()
    clock.now += 2
    assert while_waiting == [5] and turn.seconds() == 7


def test_a_run_that_wants_to_time_goes_before_any_new_cell(tmp_path, monkeypatch):
    turns, events = Turns(), []
    for name in "ab":
        (tmp_path / name).mkdir()
    timing, busy = Turn(turns, tmp_path / "a"), Turn(turns, tmp_path / "b")
    monkeypatch.setenv(RUN_FOLDER, str(tmp_path / "a"))
    code = "from helpers.performance.exclusive import alone; alone(); alone()"
    next_cell = threading.Thread(target=lambda: (busy.next_cell(), events.append("new cell")))
    with timing.taken(), busy.taken(), subprocess.Popen([sys.executable, "-c", code]) as child:
        with turns.changed:
            assert turns.changed.wait_for(lambda: turns.queue, timeout=120)
        assert child.poll() is None  # the other run is still in its cell
        next_cell.start()
        assert child.wait(timeout=60) == 0
        events.append("timed")
        timing.next_cell()
        next_cell.join()
    assert events == ["timed", "new cell"]


def test_an_interruption_stops_every_job_and_starts_no_more(casebook):
    for case in "abc":
        casebook.case(case, hang=f"import time\nopen('{case}', 'w').close()\ntime.sleep(200)")
    process = casebook.start("run", "--jobs", "2")
    while process.poll() is None and not all((casebook.root / case).exists() for case in "ab"):
        time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert process.returncode == 1 and out.count("INTERRUPTED") == 2 and "Traceback" not in err
    assert not (casebook.root / "c").exists()


def test_cases_share_a_card_only_if_their_peaks_fit_in_it(casebook, monkeypatch):
    peaks = {"all": None, "big": 20, "huge": 99, "small": 3, "wide": 10}
    for case, gib in peaks.items():
        casebook.case(case)
        notebook = nbformat.read(path := casebook.root / f"notebooks/{case}.ipynb", 4)
        notebook.metadata.casebook.update({"gpu_peak_gib": gib} if gib else {})
        nbformat.write(notebook, path)
    monkeypatch.setattr("helpers.runtime.machine.free_gpu_gib", lambda: 24)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    running, together, met = set(), set(), threading.Barrier(2, timeout=60)

    def run(case, turns):
        running.add(case)
        met.wait() if case in ("big", "small") else time.sleep(0.1)
        together.add(frozenset(running))
        running.remove(case)
        return SimpleNamespace(case=case)

    results = run_all(Project(casebook.root, casebook.root), list(peaks), 5, run)
    assert [result.case for result in results] == list(peaks)
    assert {"big", "small"} in together
    assert all(len(s) == 1 or s in ({"big", "small"}, {"small", "wide"}) for s in together)


def test_changed_runs_only_what_is_out_of_date(casebook):
    def ran(*options):
        result = casebook("run", *options)
        return "".join(case for case in "ab" if f"{case}: unchanged" not in result.stdout)

    code = dict(measure="import os\nassert os.environ['TRITON_CACHE_AUTOTUNING'] == '1'")
    casebook.case("a", **code, present="print(1)", exercise="1")
    casebook.case("b", broken="1 / 0")
    assert ran("--changed") == "ab"
    casebook.case("a", "New prose.", **code, present="print(2)", exercise="1")
    casebook.case("b")
    assert ran("--changed") == "b" and ran("--changed") == ""
    casebook.case("a", **code, exercise="2")
    run = json.loads((casebook.runs / "b.ipynb").read_text())
    run["metadata"]["casebook"]["environment"]["packages"]["torch"] = "0.1"
    (casebook.runs / "b.ipynb").write_text(json.dumps(run))
    assert ran("--changed") == "ab" and ran("--changed", "-p", "size", "4") == "ab"


def test_changed_notices_an_upgrade_of_any_package(casebook, tmp_path, monkeypatch):
    metadata = tmp_path / "site/toy.dist-info/METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: toy\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    casebook.case("a")
    assert casebook("run").returncode == 0 and "unchanged" in casebook("run", "--changed").stdout
    metadata.write_text("Name: toy\nVersion: 1.1\n")
    assert "a: passed" in casebook("run", "--changed").stdout


def test_a_run_leaves_no_socket_open(casebook):
    casebook.case("a")
    casebook("run")
    before = psutil.Process().num_fds()
    assert casebook("run").returncode == 0 and psutil.Process().num_fds() <= before


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (dict(make="o = 1", use="print(o)", reuse="o = 2"), "cell use: run again alone, it shows"),
        (dict(make="import random\nx = random.random()", use="y = x"), "it changes x"),
        (dict(start="label = label or 'cpu'", use="y = label"), "cell parameters: run again"),
        (dict(make="x = 1", drop="del x"), "cell drop: run again alone, it gives NameError"),
        (dict(one="for n in 'ab':\n    print(n)", two="for n in 'cd':\n    last = n"), "passed"),
    ],
)
def test_rerun_finds_a_cell_that_cannot_be_run_again(casebook, cells, message):
    casebook.case("one", **cells)
    result = casebook("run", "--rerun")
    assert message in result.stdout and result.returncode == (message != "passed")
    assert [cell.id for cell in casebook.read("one").cells][3:] == list(cells)
