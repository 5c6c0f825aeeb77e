"""The book's own files."""

import re
from pathlib import Path

import pytest
import yaml

from helpers.publish.project import Project, tags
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


@pytest.mark.parametrize("path", sorted(PROJECT.records.glob("*.ipynb")), ids=lambda p: p.stem)
def test_a_record_opens_whole_and_has_no_machine_paths(path):
    record = Run.read(path)
    assert record.passed and record.card and record.claims
    assert not re.search(r"""[\s"'(]/(home|root|tmp|opt|usr)/""", path.read_text())


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.stem
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(example, page.name, "exec"), namespace)  # the examples hold the assertions


@pytest.mark.parametrize("folder", ["numerics", "references", "checkpoints", "kernels"])
def test_the_tools_know_nothing_of_notebooks(folder):
    for path in (ROOT / "helpers" / folder).glob("*.py"):
        assert not re.search(r"helpers\.(chapter|publish)|IPython|nbformat", path.read_text()), path
