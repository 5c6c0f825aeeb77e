import json

import pytest

from helpers.publish.notebooks import digest
from helpers.publish.project import Project
from helpers.publish.records.store import status_report


def is_stale(casebook):
    return status_report(Project(casebook.root, casebook.root))["one"]["stale"]


def test_status_and_what_differs_from_the_record(recorded):
    result = recorded("status", "--json")
    claims = {"size": {"status": "held", "value": 42}}
    assert json.loads(result.stdout) == {
        "one": {"device": "Test Card", "stale": False, "claims": claims}
    }
    assert result.returncode == 0
    assert "size: held (6) here; held (42) in the record" in recorded("run").stdout

    recorded.case("cpu", gpu=False)
    assert recorded("status").returncode == 0
    recorded.case("new")
    result = recorded("status", "--json")
    assert json.loads(result.stdout)["new"] == {"device": None, "stale": True, "claims": {}}
    assert result.returncode == 1


def test_only_code_that_the_run_used_makes_it_stale(recorded):
    reworded = "# a comment\n" + recorded.code.replace('"', "'").replace("(", "(\n  ", 1)
    recorded.case("one", prose="New prose.", measure=reworded, exercise="print('new')", note="# hi")
    recorded.write("helpers/kernels/used.py", '"""A docstring."""\n\nSCALE = (2)  # a comment\n')
    recorded.write("helpers/kernels/unused.py", "OTHER = 1\n")
    assert not is_stale(recorded)

    recorded.write("helpers/kernels/used.py", "SCALE = 2.0\n")
    assert "helpers.kernels.used has changed" in recorded("status").stdout
    recorded.write("helpers/kernels/used.py", "SCALE = 2\n")
    for code in ({"measure": recorded.code + "\n1"}, {"measure": recorded.code, "more": "1"}, {}):
        recorded.case("one", **code)
        assert is_stale(recorded)


def test_cpu_failed_and_stale_runs_never_replace_a_record(recorded):
    before = (recorded.records / "one.ipynb").read_bytes()

    def refused(why):
        result = recorded("record", recorded.runs)
        assert result.returncode == 2 and why in result.stderr
        assert (recorded.records / "one.ipynb").read_bytes() == before

    recorded("run")
    refused("it ran on a CPU")
    recorded.pretend_gpu("one")
    recorded.write("helpers/kernels/used.py", "SCALE = 1000\n")
    refused("it is stale")
    recorded("run")
    recorded.pretend_gpu("one")
    refused("the run failed")
    (recorded.runs / "one.ipynb").write_bytes(before[:500])
    refused("not a notebook")
    (recorded.runs / "one.ipynb").write_bytes(before.replace(b'"format": 2', b'"format": 3'))
    refused("has format 3; this release reads 1 and 2")


def test_a_case_that_needs_no_gpu_is_recorded_from_a_cpu(casebook):
    casebook.case("one", gpu=False, measure='claim("size", "S.", size, at_most(9))')
    assert casebook("run").returncode == casebook("record", casebook.runs).returncode == 0
    result = casebook("status")
    assert result.returncode == 0 and "one: current; CPU" in result.stdout
    casebook.case("one", gpu=False, measure='claim("size", "S.", size, at_most(8))')
    assert casebook("status").returncode == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_saving_a_file_another_way_changes_nothing(recorded, encoding):
    for path in (recorded.root / "notebooks/one.ipynb", recorded.records / "one.ipynb"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert not is_stale(recorded)


def test_digests_are_part_of_the_record_format():
    source = 'def f(x, *, y=None):\n    return f"{x:>{y}} é", [i for i in x if i], 1.0\n'
    assert digest(source) == "125d2e85eaa5de8c"
