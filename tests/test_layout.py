"""What may import what, and that every released import path still works."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from helpers.aliases import EMPTIED, MOVED, home_of

ROOT = Path(__file__).parents[1]
FILES = sorted((ROOT / "helpers").rglob("*.py"))
GENERAL = ("numerics", "checks", "performance", "checkpoints")
LINES = (ROOT / "tests/released_names.txt").read_text().splitlines()[1:]
RELEASED = {module: names for module, *names in map(str.split, LINES)}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path):
    """Every dotted name that the file imports, inside its functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{one.name}" for one in node.names)


def reached_from(folder):
    """What the folder's modules import, directly or through others."""
    imports = {name_of(path): set(imports_of(path)) for path in FILES}
    found, todo = set(), [name for name in imports if name.startswith(f"helpers.{folder}")]
    assert todo
    while todo:
        if (name := todo.pop()) not in found:
            found.add(name)
            module = name if name in imports else name.rpartition(".")[0]
            todo += imports.get(module, ()) if module != "helpers" else ()
    return found


@pytest.mark.parametrize("folder", [*GENERAL, "systems"])
def test_the_tools_know_nothing_of_notebooks_and_general_ones_nothing_of_systems(folder):
    barred = ("helpers.chapter", "helpers.publish", "IPython", "nbformat")
    barred += ("helpers.systems",) if folder in GENERAL else ()
    assert [name for name in reached_from(folder) if name.startswith(barred)] == []


def test_chapter_only_shows_and_no_system_leans_on_another():
    assert not [n for n in reached_from("chapter") if n.startswith(("helpers.sys", "helpers.pub"))]
    for system in (path.parent.name for path in ROOT.glob("helpers/systems/*/__init__.py")):
        reached = reached_from(f"systems.{system}")
        assert {n.split(".")[2] for n in reached if n.startswith("helpers.systems.")} == {system}


def test_general_tools_name_no_chapter():
    cases = "|".join(path.stem for path in ROOT.glob("notebooks/*.ipynb"))
    for path in (path for folder in GENERAL for path in ROOT.glob(f"helpers/{folder}/**/*.py")):
        assert not re.search(cases, path.read_text()), path


def test_no_module_uses_an_old_path():
    assert [n for path in FILES for n in imports_of(path) if home_of(n) != n] == []
    assert not any((ROOT / "helpers" / f"{old.replace('.', '/')}.py").exists() for old in MOVED)


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {name_of(p) for p in FILES if p.stem == "__init__"} == set(listed) - {"helpers.shipped"}


@pytest.mark.parametrize("old", RELEASED)
def test_a_released_path_gives_the_same_objects(old):
    module = import_module(old)
    assert old in EMPTIED or module is import_module(home_of(old))
    for name in RELEASED[old]:
        value = getattr(module, name)
        if getattr(value, "__module__", "").startswith("helpers.") and hasattr(value, "__name__"):
            assert home_of(value.__module__) == value.__module__  # no second copy was loaded


def test_an_old_path_works_as_the_first_import_in_every_spelling():
    script = """
import helpers.checkpoints.megatron.geometry as old
from helpers.checkpoints.megatron import geometry
from helpers.references import split_kv
import helpers.systems.mamba2.megatron.geometry as new, helpers.references.split_kv
assert old is geometry is new and new.__name__ == new.__spec__.name
assert split_kv is helpers.references.split_kv is helpers.systems.flash_decode.split_kv
import helpers.kernels.nothing
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr.endswith("No module named 'helpers.kernels.nothing'\n")
