"""Start a new investigation, and keep the table of contents complete."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import yaml

from helpers.publish.contents import entries_of
from helpers.publish.project import Project, copy_tree, read_notebook, write_notebook, write_whole
from helpers.runtime.errors import InputError

TEMPLATE = Path(__file__).with_name("template.ipynb")
LONGEST_NAME = 60
PARTS = ("notebooks", "book", "_config.yml")
NEW_GROUP = b"More cases"
OPEN_GROUPS = (NEW_GROUP, b"Investigations")  # captions that suit a case on any subject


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
    """The table of contents, with each case that it lacks. The rest keeps its bytes."""
    data, cases = toc.read_bytes(), list(cases)
    try:
        listed = entries_of(data, cases)
        if missing := [case for case in cases if case not in listed]:
            data = _with_entries(data, missing)
            listed = entries_of(data, cases)
    except yaml.YAMLError as error:
        raise InputError(f"{toc}: malformed YAML: {' '.join(str(error).split())}") from error
    if missing := [case for case in cases if case not in listed]:
        raise InputError(f"{toc}: add `- file: chapters/{missing[0]}` where the chapter belongs")
    return data


def _with_entries(data: bytes, cases: list[str]) -> bytes:
    """Add to the group that takes any case, which is made if need be, or else to the plain list."""
    chapters = _items(data, rb"file: +[\"']?chapters/")
    if not chapters:
        return data
    groups = [
        (group, inside[-1])
        for group in _items(data, rb"caption: +[\"']?(?P<caption>[\w ]*\w)?")
        if (inside := [one for one in chapters if group.start() < one.start() < group.end()])
    ]
    open_ends = [last for group, last in groups if group["caption"] in OPEN_GROUPS]
    if open_ends or not groups:
        after, lines = (open_ends or chapters)[-1], []
        dash = after["dash"]
    else:
        after = groups[-1][0]
        margin = b" " * len(after["dash"])
        lines = [after["dash"] + b"caption: " + NEW_GROUP, margin + b"chapters:"]
        dash = margin + b"  - "
    lines += [dash + f"file: chapters/{case}".encode() for case in cases]
    newline = b"\r\n" if b"\r\n" in data else b"\n"
    return data[: after.end()] + b"".join(newline + line for line in lines) + data[after.end() :]


def _items(data: bytes, opening: bytes) -> list[re.Match[bytes]]:
    """Each item of a YAML list that opens so, with the lines that are indented under it."""
    first_line = rb"(?m)^(?P<dash>(?P<indent> *)- +)" + opening + rb"[^\r\n]*"
    deeper_line = rb"(?:\r?\n *(?:#[^\r\n]*)?)*\r?\n(?P=indent) +[^\s#][^\r\n]*"
    return list(re.finditer(first_line + rb"(?:" + deeper_line + rb")*", data))
