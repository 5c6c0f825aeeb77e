"""Present cells are run again, on a record's data and on nothing else."""

import json

import pytest

from helpers.publish.project import Project
from helpers.publish.records.runs import Run
from helpers.publish.site.presenting import presented
from helpers.runtime.errors import Failure

TOKEN = "an-access-token-1234"
CELLS = dict(
    measure="import os, numpy as np\nopen('measured', 'a').write('x')\n"
    "from helpers.performance.timing import Timing, seconds\n"
    "times, numbers = {(1, 'a'): Timing(2.0, 1.0, 3.0)}, np.arange(3.0)\n"
    "model, huge, stage, unshown = object(), np.zeros(10**6), 'early', np.ones(10**5)\n"
    "token, path = os.environ['MY_TOKEN'], os.getcwd() + '/file'\n"
    "for n in (1, 2):\n    claim(f'inline-{n}', f'Number {n} is old.', n * size, at_most(99))",
    present="print(stage, times[1, 'a'])\nclaim('shown', 'Old words.', size, at_most(99))",
    later="stage, config = 'late', {'lr': 0.5, 'note': 'private'}",
    present_later="print(stage, len(numbers), len(path), len(token), huge.sum(), config['lr'])",
)


@pytest.fixture(scope="module")
def book(shared_casebook):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_TOKEN", TOKEN)
        shared_casebook.case("one", **CELLS)
        assert shared_casebook("run", "-p", "size", "7").returncode == 0
    return shared_casebook


def shown_with(book, **edited):
    book.case("one", **CELLS | edited)
    project = Project(book.root, book.root / "_build")
    run = Run.find(project.runs, "one")
    assert run.staleness(project, "one") is None
    run = presented(project, {"one": run})["one"]
    assert (book.root / "measured").read_text() == "x"
    return run, {cell.id: cell.outputs for cell in run.notebook.cells}


def text_of(outputs):
    return "".join(output.get("text", "") for output in outputs)


def test_todays_cells_show_the_data_as_it_stood_and_claims_take_todays_words(book):
    run, outputs = shown_with(
        book,
        measure=CELLS["measure"].replace("Number {n} is old.", "New: {n}"),
        present=CELLS["present"].replace("'Old words.'", "f'New {stage} words.'"),
        present_later="import ipywidgets, matplotlib.pyplot as plt\n"
        "print(stage, numbers.sum(), path)\n"
        "plt.plot(numbers)\nplt.show()\nipywidgets.IntSlider(size)",
    )
    assert text_of(outputs["present"]) == "early 2000 ms (1000 to 3000)\n"
    assert text_of(outputs["present_later"]) == "late 3.0 ./file\n"
    assert {id: (c["sentence"], c["value"]) for id, c in run.claims.items()} == {
        "inline-1": ("New: 1", 7),
        "inline-2": ("New: 2", 14),
        "shown": ("New early words.", 7),
    }
    *_, figure, slider = outputs["present_later"]
    (saved,) = run.notebook.metadata.widgets.values()
    id = slider.data["application/vnd.jupyter.widget-view+json"].model_id
    assert figure.data["image/png"] and saved["state"][id]["state"]["value"] == 7


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print(model)", "model, which is not in the record: a value of type object is not data"),
        ("print(huge)", "huge, which is not in the record: it is larger than 4,000,000 bytes"),
        ("print(token)", "it seems to hold a password or an access token"),
        ("print(nothing)", "no measuring cell before it sets that name"),
        ("open('measured').read()", "FileNotFoundError"),
        ("seconds(print)", "a present cell cannot measure"),
        ("import os; os._exit(0)", "its present cells crashed"),
    ],
)
def test_a_cell_that_reaches_for_anything_else_fails(book, code, message):
    with pytest.raises(Failure, match=message):
        shown_with(book, present_later=code)


@pytest.mark.parametrize("read", ["unshown", "label", "config", "config['note']", "times[2]"])
def test_a_cell_that_now_reads_what_was_not_kept_asks_for_a_new_run(book, read):
    book.case("one", **CELLS | {"present_later": f"print({read})"})
    project = Project(book.root, book.root / "_build")
    run = Run.find(project.runs, "one")
    said = f"cell present_later now reads {read}, which was not kept; run it again"
    assert run.changes(project, "one").cell == said
    with pytest.raises(Failure, match="run the case again"):
        presented(project, {"one": run})


def test_a_cell_can_delete_what_was_not_kept_and_call_an_earlier_cells_function(book):
    _, outputs = shown_with(
        book,
        present=CELLS["present"] + "\ndef rate():\n    return config['lr']",
        present_later="del unshown\nprint(rate())",
    )
    assert text_of(outputs["present_later"]) == "0.5\n"


def test_a_figure_follows_an_edit_of_the_authors_own_module(book):
    for label in ("old", "newer"):
        book.write("src/labels.py", f"TITLE = {label!r}\n")
        _, outputs = shown_with(book, present_later="import labels\nprint(labels.TITLE)")
        assert text_of(outputs["present_later"]) == f"{label}\n"


def test_a_record_is_strict_json_and_holds_no_secret(book):
    text = (book.runs / "one.ipynb").read_text()
    assert TOKEN not in text and json.loads(text, parse_constant=pytest.fail)


def test_a_run_warns_at_once_of_a_cell_that_the_build_cannot_run(casebook):
    casebook.case("one", measure="def f():\n    return 1", present="print(f())")
    assert "cannot run cell present, as f is not in the record" in casebook("run").stdout


def test_if_a_changed_helper_breaks_a_present_cell_the_records_own_output_stands(casebook):
    casebook.write("helpers/toy.py", "def half(x):\n    return x / 2\n")
    show = "claim('half', 'S.', half(size), at_most(2))"
    casebook.case("one", tools="from helpers.toy import half", present=show)
    casebook("run")
    project = Project(casebook.root, casebook.root / "_build")
    for body in ("x * 100", "1 / 0"):
        casebook.write("helpers/toy.py", f"def half(x):\n    return {body}\n")
        claim = presented(project, {"one": Run.find(project.runs, "one")})["one"].claims["half"]
        assert (claim["status"], claim["value"]) == ("held", 1.5)
