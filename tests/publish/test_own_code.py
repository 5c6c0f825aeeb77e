"""Staleness follows the author's own files, however a run reaches them."""

import json
import py_compile
from contextlib import contextmanager

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from helpers.publish.project import Project
from helpers.publish.records.runs import Run

VALUE = "VALUE = 1\n"
KERNEL = """import indirect
from helpers.kernels.used import SCALE

def used():
    import lazy
    return inner() * SCALE

def inner():
    return 1

def draw():
    import never_imported
    return 2
"""
LOADED = {
    "mykernel.py": KERNEL,
    "handed_on.py": "def hook():\n    return 1\n",
    "notebooks/other.ipynb": nbformat.writes(new_notebook(cells=[new_code_cell(VALUE)])),
    "isolated child.py": f"import of_isolated\n{VALUE}",
    "kernel.cu": "int value = 1;\n",
    "helpers/script.py": "def main():\n    return 1\nmain()\n",
    "helpers/of_emptied.py": "def main():\n    return 1\n",
    **dict.fromkeys(["indirect.py", "lazy.py", "notebooks/beside.py", "for_a_claim.py"], VALUE),
    **dict.fromkeys(["src/pkg/__init__.py", "src/pkg/part.py", "deep/er/by_path.py"], VALUE),
    **dict.fromkeys(["magic.py", "read.py", "in_child.py", "of_isolated.py"], VALUE),
}
OTHERS = ["never_imported.py", "for_an_exercise.py", "env/lib/library.py", "_build/built.py"]
CELLS = dict(
    paths="import runpy, subprocess, sys\nsys.path += ['notebooks', 'src', 'env/lib', '_build']",
    own="import mykernel, handed_on, beside, library, built\nfrom pkg.part import VALUE\n"
    "value, hooks = mykernel.used(), [handed_on, handed_on.__name__]\n"
    "runpy.run_path('deep/er/by_path.py')\nrunpy.run_path('helpers/script.py')\n"
    "text = open('kernel.cu').read() + open('read.py').read()",
    magics="%run magic.py\n%run notebooks/other.ipynb",
    children="def python(*words, **options):\n"
    "    subprocess.run([sys.executable, *words], check=True, **options)\n"
    "python('-c', '__import__(\"in_\" + \"child\")')\npython('-E', 'isolated child.py')\n"
    "python('-c', 'from helpers.of_emptied import main; main()', env={})",
    write="%%writefile generated.py\nVALUE = 1",
    use="import generated\nrows = [1, 2]",
    present="import for_a_claim, random\nmykernel.draw\nrandom.Random(1).shuffle(rows)\n"
    "claim('one', 'S.', for_a_claim.VALUE + rows[0], at_most(9))",
    exercise="import for_an_exercise",
)


@pytest.fixture(scope="module")
def book(shared_casebook):
    for name, text in (LOADED | dict.fromkeys([*OTHERS, "env/pyvenv.cfg"], VALUE)).items():
        shared_casebook.write(name, text)
    py_compile.compile(shared_casebook.root / "indirect.py")  # then its source is never opened
    shared_casebook.case("one", gpu=False, **CELLS)
    done = shared_casebook("run")
    assert done.returncode == 0, done.stdout + done.stderr
    return shared_casebook


def changes(book, run=None):
    project = Project(book.root, book.root / "_build")
    return (run or Run.find(project.runs, "one")).changes(project, "one")


@contextmanager
def edited(path, old="", new=None):
    """Replace some text in a file for a while. With no new text, delete the file."""
    text = path.read_text()
    assert old in text
    if new is None:
        path.unlink()
    else:
        path.write_text(text.replace(old, new))
    try:
        yield
    finally:
        path.write_text(text)


@pytest.mark.parametrize("name", LOADED)
def test_an_edit_of_a_file_that_was_loaded_is_named(book, name):
    module = name.removesuffix(".py").replace("/", ".")
    with edited(book.root / name, " 1", " 7"):
        assert changes(book).helpers == [f"main in {module}" if "helpers" in name else name]


def test_a_constant_of_helpers_that_only_own_code_reads_is_followed(book):
    with edited(book.root / "helpers/kernels/used.py", "2", "7"):
        assert changes(book).helpers == ["SCALE in helpers.kernels.used"]


def test_a_file_that_is_gone_or_does_not_parse_has_changed(book):
    for new in (None, "def ("):
        with edited(book.root / "lazy.py", VALUE, new):
            assert str(changes(book)) == "lazy.py has changed"


@pytest.mark.parametrize(
    "edit",
    [
        *((name, "1", "7") for name in OTHERS),
        ("generated.py",),
        ("mykernel.py", "return 2", "return 7"),
        ("mykernel.py", "def inner():", 'def inner():  # see draw\n    """See draw."""'),
        ("kernel.cu", "\n", "\r\n"),
    ],
    ids=str,
)
def test_these_edits_keep_a_record_current(book, edit):
    name, *replacement = edit
    with edited(book.root / name, *replacement):
        assert str(changes(book)) == ""


def test_a_new_import_of_an_own_module_is_a_change(book):
    with edited(
        book.root / "notebooks/one.ipynb", "import mykernel", "import never_imported, mykernel"
    ):
        assert changes(book).helpers == ["never_imported.py"]


def test_a_present_cell_that_alters_a_claims_input_by_a_call_counts_whole(book):
    with edited(book.root / "notebooks/one.ipynb", "Random(1)", "Random(2)"):
        assert changes(book).cell == "cell present has changed"


def test_an_edit_during_the_run_is_not_taken_for_what_ran(casebook):
    casebook.write("mykernel.py", VALUE)
    casebook.case("one", use="import mykernel\nopen('mykernel.py', 'w').write('VALUE = 22')")
    assert casebook("run").returncode == 0
    assert changes(casebook).helpers == ["mykernel.py"]


def test_an_older_record_is_stale_only_if_it_may_have_loaded_own_code(recorded):
    path = recorded.records / "one.ipynb"
    data = json.loads(path.read_bytes())
    del data["metadata"]["casebook"]["own_code"]
    path.write_text(json.dumps(data))
    for name in ("mykernel.py", "lib/deep.py", "tests/numpy.py", "tools/script.py"):
        recorded.write(name, VALUE)
    for code, unfollowed in {
        "import numpy, json\nif False:\n    import flash_attn": [],
        "import numpy as np, mykernel": ["mykernel.py"],
        "def f():\n    from deep import VALUE": ["lib/deep.py"],
        "%run tools/script.py": ["tools/script.py"],
        "run([python, '-m', 'mykernel'])": ["mykernel.py"],
        "import since_deleted": ["since_deleted"],
    }.items():
        run = Run.read(path)
        run.notebook.cells.append(new_code_cell(code))
        found = changes(recorded, run)
        assert found.unfollowed == unfollowed and ("run it again" in str(found)) == bool(unfollowed)
