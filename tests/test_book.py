"""The book's own files."""

import doctest
import re
import shlex
from pathlib import Path

import pytest
import yaml

from helpers.cli import main
from helpers.publish.authoring import TEMPLATE
from helpers.publish.project import Project, read_notebook, tags
from helpers.publish.runs import Run

ROOT = Path(__file__).parents[1]
PROJECT = Project(ROOT, ROOT / "_build")
PAGES = [ROOT / "README.md", *sorted((ROOT / "book/manual").glob("*.md"))]


@pytest.mark.parametrize("case", PROJECT.cases())
def test_a_notebook_is_stripped_and_in_the_contents(case):
    notebook = PROJECT.notebook(case)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert sum("parameters" in tags(cell) for cell in notebook.cells) == 1
    parts = yaml.safe_load((ROOT / "book/_toc.yml").read_text())["parts"]
    assert {"file": f"chapters/{case}"} in [entry for part in parts for entry in part["chapters"]]


@pytest.mark.parametrize(
    "path",
    [TEMPLATE, *(ROOT / f"notebooks/{case}.ipynb" for case in PROJECT.cases())],
    ids=lambda p: p.stem,
)
def test_a_chapter_has_a_prediction_and_three_exercises(path):
    cells = read_notebook(path).cells
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert re.search(r"\*\*Predict\.\*\*.*?<summary>Answer", prose, re.DOTALL)
    assert "A new fault" in prose
    checks = [cell for cell in cells if "exercise" in tags(cell) and ".check(...)" in cell.source]
    solutions = [cell for cell in cells if "solution" in tags(cell) and ".solution(" in cell.source]
    assert len(checks) == len(solutions) >= 3


@pytest.mark.parametrize("case", PROJECT.cases())
def test_a_chapter_says_what_memory_and_time_it_needs(case):
    text = "\n\n".join(cell.source for cell in PROJECT.notebook(case).cells)
    (said,) = [" ".join(p.split()) for p in text.split("\n\n") if p.startswith("**To run it.**")]
    assert re.search(r"\d s\b|minute", said)
    for gib in re.findall(r"(?:gpu_gib=|gpu_memory\()(\d+)\b(?! \*|\.)", text):
        assert f" {gib} GiB" in said
    ram = int(re.search(r"(\d+) GiB of RAM", said)[1])
    if record := Run.find(PROJECT.records, case):
        assert record.facts.environment.peak_host_bytes <= ram * 2**30


@pytest.mark.parametrize("path", sorted(PROJECT.records.glob("*.ipynb")), ids=lambda p: p.stem)
def test_a_record_opens_whole_and_has_no_machine_paths(path):
    record = Run.read(path)
    assert record.passed and record.card and record.claims
    assert not re.search(r"""[\s"'(]/(home|root|tmp|opt|usr)/""", path.read_text())


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.stem
)
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    blocks = r"```(python|bash)\n((?:(?!```).)*)```(?:\n\n```text\n(.*?)```)?"
    for language, example, shown in re.findall(blocks, page.read_text(), re.DOTALL):
        if language == "python":
            exec(compile(example, page.name, "exec"), namespace)  # examples hold assertions
        elif shown:
            main(shlex.split(example)[1:])
        printed = capsys.readouterr().out
        assert not shown or doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)


def test_each_indexed_error_message_is_one_that_a_record_shows():
    index = (ROOT / "book/primer/symptoms.md").read_text()
    messages = re.findall(r"```text\n(.*)\n```", index)
    records = "".join(path.read_text() for path in PROJECT.records.glob("*.ipynb"))
    assert messages and [message for message in messages if message not in records] == []


def test_the_headline_figures_are_the_records():
    row = {
        "eagle3-attention": ["speedup-2176", "speedup-16384"],
        "nvfp4-o-projection": ["w4a16-speedup"],
        "cuda-graph-decode": ["graph-speedup"],
    }
    recorded = [
        Run.find(PROJECT.records, case).claims[id]["value"] for case in row for id in row[case]
    ]
    stated = [float(figure) for figure in re.findall(r"([\d.]+)×", PAGES[0].read_text())]
    assert stated == pytest.approx(recorded, rel=0.005)


@pytest.mark.parametrize("folder", ["numerics", "references", "checkpoints", "kernels"])
def test_the_tools_know_nothing_of_notebooks(folder):
    for path in (ROOT / "helpers" / folder).glob("*.py"):
        assert not re.search(r"helpers\.(chapter|publish)|IPython|nbformat", path.read_text()), path
