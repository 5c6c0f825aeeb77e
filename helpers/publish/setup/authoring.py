"""Start a new investigation from the template."""

import re
import shutil
from pathlib import Path

from helpers.publish.notebooks import read_notebook
from helpers.publish.project import Project, copy_tree, write_notebook, write_whole
from helpers.publish.site.contents import (
    with_cases,
)
from helpers.runtime.errors import InputError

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
