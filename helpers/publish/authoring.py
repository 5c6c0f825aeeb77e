"""Start a new investigation, and keep the table of contents complete."""

import re
import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from helpers.errors import InputError
from helpers.publish.project import Project, copy_tree, read_notebook, write_notebook, write_whole

TEMPLATE = Path(__file__).with_name("template.ipynb")
LONGEST_NAME = 60
PARTS = ("notebooks", "book", "_config.yml")


def check_name(project: Project, name: str) -> None:
    if len(name) > LONGEST_NAME or not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise InputError(
            f"a case's name is lower-case words joined by hyphens, such as my-first-case, of at "
            f"most {LONGEST_NAME} characters, and not {name[:80]!r}"
        )
    path = project.root / "notebooks" / f"{name}.ipynb"
    if path.exists() or path.is_symlink():
        raise InputError(f"the case {name} already exists; choose another name")


def new_case(project: Project, name: str, gpu: bool) -> Path:
    """Write a notebook that runs as it is, and add it to the contents.

    The installed book is never changed: it is first copied into the working directory.
    """
    check_name(project, name)
    if project.shipped:
        project = own_copy(project, Path.cwd())
    toc, path = project.root / "book" / "_toc.yml", project.root / "notebooks" / f"{name}.ipynb"
    contents = with_cases(toc, [name])
    notebook = read_notebook(TEMPLATE)
    title = name.replace("-", " ").capitalize()
    notebook.cells[0].source = notebook.cells[0].source.replace("CASE_TITLE", title)
    notebook.metadata.casebook.gpu = gpu
    write_notebook(notebook, path)
    write_whole(toc, contents)
    return path


def own_copy(shipped: Project, folder: Path) -> Project:
    """Copy the installed book into a folder, where it can be changed."""
    for part in PARTS:
        if (folder / part).exists():
            raise InputError(
                f"{folder / part} is in the way of a new casebook; use an empty folder"
            )
    for part in PARTS:
        copy = copy_tree if (shipped.root / part).is_dir() else shutil.copyfile
        copy(shipped.root / part, folder / part)
    return Project(folder, folder / "_build")


def with_cases(toc: Path, cases: Iterable[str]) -> bytes:
    """The table of contents, with each case that it lacks added after its last chapter."""
    data = toc.read_bytes()
    try:
        listed = list(_entries(yaml.safe_load(data)))
    except yaml.YAMLError as error:
        raise InputError(f"{toc}: malformed YAML: {' '.join(str(error).split())}") from error
    missing = [case for case in cases if not any(fnmatch(f"chapters/{case}", e) for e in listed)]
    if not missing:
        return data
    lines = list(re.finditer(rb"(?m)^( *- +file: +)[\"']?chapters/[^\r\n]*(?=(\r\n)?)", data))
    if not lines:
        raise InputError(f"{toc}: add `- file: chapters/{missing[0]}` where the chapter belongs")
    last = lines[-1]
    start = (last[2] or b"\n") + last[1]
    added = b"".join(start + f"chapters/{case}".encode() for case in missing)
    return data[: last.end()] + added + data[last.end() :]


def _entries(node: Any) -> Iterable[str]:
    """Every file and glob that the contents name."""
    if isinstance(node, dict):
        yield from (
            str(node[key]).removesuffix(".ipynb") for key in ("file", "glob") if key in node
        )
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _entries(child)
