"""A notebook that holds every result type, and its record, exactly as release 35cf607 made them."""

import html
import json
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell

FIXTURE = Path(__file__).with_name("format_2")
CASE = "results"
RECORD = nbformat.read(FIXTURE / "record.ipynb", 4)
PRESENT_CELLS = [cell for cell in RECORD.cells if "present" in cell.metadata.get("tags", [])]
# The classes in each variable, with its own first.
CLASSES = {
    "flat": "Comparison",
    "nested": "Comparison",
    "leaking": "Diagnosis DiagnosisFinding Comparison",
    "sealed": "Diagnosis",
    "live": "Divergence Comparison Layer Coverage Line",
    "rewritten": "Divergence Comparison Layer Coverage Line",
    "compiled": "Divergence Comparison Layer Coverage",
    "backward": "Divergence Comparison Layer Coverage Line",
    "saved": "Divergence Comparison Layer TraceCoverage",
    "overflow": "NonFinite",
    "parity": "Parity Outcome Phase Comparison",
    "unwritten": "KernelReport KernelFinding Case Comparison",
    "inaccurate": "KernelReport KernelFinding Case Comparison",
    "paths": "ModelCheck Disagreement",
    "fair": "SamplerReport",
    "warm": "SamplerReport SamplerFinding Count",
    "uncut": "SamplerReport SamplerFinding Count",
    "reseeded": "SamplerReport SamplerFinding",
    "precision": "PrecisionReport LostPrecision",
    "audited": "Audit AuditFinding",
    "timed": "Benchmark Point Timing",
    "times": "Timing",
    "generated": "GeneratedCode",
}
REPORTS = [name for name in CLASSES if name not in ("times", "generated")]
PASSING = {"sealed", "fair"}
LOCATIONS = {"live", "rewritten", "compiled", "backward", "saved", "overflow"}

# One more present cell, which describes the objects that the presenter has rebuilt.
INSPECTION = """
import dataclasses, traceback, types

def objects_in(value):
    if isinstance(value, types.SimpleNamespace):
        yield value
    elif dataclasses.is_dataclass(value):
        yield value
        yield from objects_in([getattr(value, one.name) for one in dataclasses.fields(value)])
    elif isinstance(value, Mapping):
        yield from objects_in(list(value.values()))
    elif isinstance(value, list | tuple):
        if hasattr(value, "_fields"):
            yield value
        for item in value:
            yield from objects_in(item)

def describe(value):
    facts = {}
    try:
        kinds = [type(one) for one in objects_in(value)]
        facts["classes"] = [[kind.__module__, kind.__name__] for kind in kinds]
        facts["text"] = [str(one) for one in objects_in(value)]
        if hasattr(value, "to_json"):
            facts |= {"truthy": bool(value), "json": value.to_json()}
    except Exception:
        facts["error"] = traceback.format_exc()
    return facts

print(json.dumps({name: describe(value) for name, value in dict(%s).items()}))
"""


@pytest.fixture(scope="module")
def printed(shared_casebook):
    """Return what each present cell prints on the page that today's code builds from the record."""
    notebook = nbformat.read(FIXTURE / "notebook.ipynb", 4)
    source = INSPECTION % ", ".join(f"{name}={name}" for name in CLASSES)
    notebook.cells.append(new_code_cell(source, id="inspection", metadata={"tags": ["present"]}))
    for cell in notebook.cells:
        # If an unedited cell fails on a stale record, the page shows its recorded output instead.
        if "present" in cell.metadata.get("tags", []):
            cell.source = f"print('BEGIN {cell.id}')\n{cell.source}\nprint('END')"
    shared_casebook.write(f"notebooks/{CASE}.ipynb", nbformat.writes(notebook))
    shared_casebook.records.mkdir(parents=True)
    shutil.copy(FIXTURE / "record.ipynb", shared_casebook.records / f"{CASE}.ipynb")

    result = shared_casebook("build")
    assert result.returncode == 0, result.stdout + result.stderr
    assert not (shared_casebook.runs / f"{CASE}.ipynb").exists(), "the build measured again"
    page = (shared_casebook.root / f"_build/html/chapters/{CASE}.html").read_text()
    text = html.unescape(re.sub("<[^>]*>", "", page))
    return dict(re.findall(r"(?ms)^BEGIN ([\w-]+)\n(.*?)^END$", text))


@pytest.fixture(scope="module")
def rebuilt(printed):
    return json.loads(printed["inspection"])


def test_the_record_is_of_format_2():
    assert RECORD.metadata.casebook.format == 2


@pytest.mark.parametrize("cell", PRESENT_CELLS, ids=lambda cell: cell.id)
def test_a_present_cell_prints_what_the_record_printed(printed, cell):
    assert printed[cell.id] == "".join(output.text for output in cell.outputs)


@pytest.mark.parametrize("name", CLASSES)
def test_each_object_comes_back_as_its_own_class_and_prints(rebuilt, name):
    assert "error" not in rebuilt[name], rebuilt[name]["error"]
    modules, classes = zip(*rebuilt[name]["classes"], strict=True)
    expected = CLASSES[name].split()
    assert classes[0] == expected[0] and set(classes) == set(expected)
    assert all(rebuilt[name]["text"])
    # A named tuple whose class is gone is rebuilt from its fields, in the decoder's own module.
    assert all(module.startswith("helpers.") and "publish" not in module for module in modules)


@pytest.mark.parametrize("name", REPORTS)
def test_each_report_keeps_its_verdict_and_gives_strict_json(rebuilt, name):
    assert "error" not in rebuilt[name], rebuilt[name]["error"]
    assert rebuilt[name]["truthy"] == (name in PASSING | LOCATIONS)
    report = json.loads(rebuilt[name]["json"], parse_constant=pytest.fail)
    assert report["ok"] == (name in PASSING) and report["text"] == rebuilt[name]["text"][0]
    assert report["versions"] == {}  # the record has none, and today's would be another run's
