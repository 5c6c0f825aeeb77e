"""A small casebook of its own for each test, driven through the command's `main`."""

import inspect
import io
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from helpers.cli import main
from helpers.needs import Need
from helpers.publish.site.vendor import SCRIPTS
from helpers.runtime.usage import RUN_FOLDER

ROOT = Path(__file__).parents[2]
# The chapter package's other modules and helpers.needs import torch: most of a small run's time.
LIGHT_INIT = "from helpers.chapter.claims import *\n"
LIGHT_NEED = f"from dataclasses import dataclass\n\n{inspect.getsource(Need)}"


class Casebook:
    def __init__(self, root):
        self.root = root
        self.runs, self.records = root / "_build/runs", root / "book/recorded"
        skip = shutil.ignore_patterns("__pycache__")
        for folder in ("helpers", "book/assets", "book/extensions"):
            shutil.copytree(ROOT / folder, root / folder, ignore=skip)
        shutil.copy(ROOT / "_config.yml", root)
        self.write("helpers/chapter/__init__.py", LIGHT_INIT)
        self.write("helpers/need.py", LIGHT_NEED)
        claims = root / "helpers/chapter/claims.py"
        claims.write_text(claims.read_text().replace("helpers.needs ", "helpers.need "))
        for script in SCRIPTS.values():  # as if fetched, so that no build calls npm
            (root / "_build/vendor" / script.package.replace("/", "-")).mkdir(parents=True)
        self.write("helpers/kernels/used.py", "SCALE = 2\n")
        self.write("book/index.md", "# Book\n")
        self.write("book/manual/claims.md", "# Claims\n")
        self.write(
            "book/_toc.yml",
            "format: jb-book\nroot: index\n"
            "chapters: [{glob: chapters/*}, {file: status}, {file: manual/claims}]\n",
        )

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def case(self, name, prose="Prose.", gpu=True, needs=(), **code):
        cells = [
            new_markdown_cell(f"# Case {name}\n\n{prose}", id="title"),
            new_code_cell(
                'size = 3\nlabel = ""', id="parameters", metadata={"tags": ["parameters"]}
            ),
            new_code_cell("from helpers.chapter import *", id="imports"),
        ]
        for id, source in code.items():
            tags = [tag for tag in ("exercise", "present") if id.startswith(tag)]
            cells.append(new_code_cell(source, id=id, metadata={"tags": tags}))
        notebook = new_notebook(
            cells=cells, metadata={"casebook": {"gpu": gpu, "needs": list(needs)}}
        )
        self.write(f"notebooks/{name}.ipynb", nbformat.writes(notebook))

    def start(self, *arguments):
        """Start the command in a process of its own, for a test that is about the process."""
        command = [sys.executable, "-m", "helpers", *map(str, arguments)]
        pipe = subprocess.PIPE
        # Tests that were started in the background would pass on an ignored SIGINT.
        listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(
            command, cwd=self.root, stdout=pipe, stderr=pipe, text=True, preexec_fn=listen
        )

    def __call__(self, *arguments):
        """Run the command in this process. A notebook still gets a kernel of its own."""
        out, err = io.StringIO(), io.StringIO()
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with chdir(self.root), patch.dict(os.environ), redirect_stdout(out), redirect_stderr(err):
            try:
                status = main(list(map(str, arguments)))
            finally:
                signal.signal(signal.SIGTERM, on_sigterm)
        return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())

    def read(self, name):
        return nbformat.read(self.runs / f"{name}.ipynb", 4)

    def pretend_gpu(self, name):
        """Relabel a test's run, since there is no GPU to make one on."""
        notebook = self.read(name)
        notebook.metadata.casebook.environment.card = "Test Card"
        nbformat.write(notebook, self.runs / f"{name}.ipynb")


@pytest.fixture
def casebook(tmp_path):
    return Casebook(tmp_path / "a {book}")


@pytest.fixture
def time_runs_out(monkeypatch):
    """Stop the runs' clocks, and return code that moves its own run's clock on by an hour."""
    monkeypatch.setattr(
        "helpers.publish.run.schedule.Turn.seconds",
        lambda turn: 3600 * (turn._folder / "late").exists(),
    )
    return f"import os\nopen(os.environ[{RUN_FOLDER!r}] + '/late', 'w').close()\n"


@pytest.fixture(scope="module")
def shared_casebook(tmp_path_factory):
    """One for a whole file of tests, which must each put back what they change."""
    return Casebook(tmp_path_factory.mktemp("shared") / "book")


@pytest.fixture(scope="session")
def recorded_once(tmp_path_factory):
    casebook = Casebook(tmp_path_factory.mktemp("recorded") / "a {book}")
    casebook.code = (
        'from helpers.kernels.used import SCALE\nclaim("size", "S.", SCALE * size, at_most(99))'
    )
    casebook.case("one", measure=casebook.code, exercise="print('old exercise')")
    assert casebook("run", "-p", "size", "21").returncode == 0
    casebook.pretend_gpu("one")
    assert casebook("record", casebook.runs).returncode == 0
    return casebook


@pytest.fixture
def recorded(casebook, recorded_once):
    """A casebook whose case `one` has a current record."""
    shutil.copytree(recorded_once.root, casebook.root, dirs_exist_ok=True)
    casebook.code = recorded_once.code
    return casebook
