"""Where a casebook keeps its files, and how to write there."""

import os
import re
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Self

import nbformat
from nbformat import NotebookNode

from helpers.chapter.book import PACKAGE, SHIPPED, find_root
from helpers.publish.notebooks import mark_added_cells, read_notebook
from helpers.runtime import machine
from helpers.runtime.errors import InputError
from helpers.runtime.files import atomic_file

SCRATCH = re.compile(r"Untitled(-?\d+)?|.*-Copy\d+")  # the names that Jupyter makes up


@dataclass(frozen=True)
class Project:
    """A casebook. `root` holds `notebooks/` and `book/`, and `output` all that is generated."""

    root: Path
    output: Path

    @classmethod
    def find(cls) -> Self:
        """Return the casebook around the working directory, or else this package's own."""
        root, here = find_root(), Path.cwd()
        if root is None:
            raise InputError(
                f"no casebook here: {here} is not inside a folder with notebooks/ and book/"
            )
        return cls(root, (here if root == SHIPPED else root) / "_build")

    @property
    def shipped(self) -> bool:
        """Whether this is the installed package's own copy, which is never written to."""
        return self.root == SHIPPED

    @property
    def package(self) -> Path:
        """The `helpers` that this casebook's notebooks import."""
        own = self.root / "helpers"
        return own if (own / "__init__.py").is_file() else PACKAGE

    @property
    def runs(self) -> Path:
        return self.output / "runs"

    @property
    def records(self) -> Path:
        return self.root / "book" / "recorded"

    @property
    def locks(self) -> Path:
        """The folder of lock files. A casebook that has none goes by its package's."""
        folders = [folder / ".ci" for folder in (self.root, SHIPPED, PACKAGE.parent)]
        return next((folder for folder in folders if any(folder.glob("*.lock"))), folders[0])

    def cases(self, wanted: Sequence[str] = ()) -> list[str]:
        """Return the wanted cases, or all of them. A case may be given as its notebook's path."""
        stems = (path.stem for path in (self.root / "notebooks").glob("[!.]*.ipynb"))
        known = sorted(stem for stem in stems if not SCRATCH.fullmatch(stem))
        if not known:
            raise InputError(f"{self.root / 'notebooks'} holds no notebooks")
        names = [Path(name).stem if name.endswith(".ipynb") else name for name in wanted]
        for name in names:
            if name not in known:
                raise InputError(f"unknown case {name!r}; the cases are {', '.join(known)}")
        return list(dict.fromkeys(names)) or known

    def notebook(self, case: str) -> NotebookNode:
        return mark_added_cells(read_notebook(self.root / "notebooks" / f"{case}.ipynb"))

    def lacks(self, case: str) -> list[str]:
        """Return the packages that a case cannot run without, and that are not installed."""
        needs = self.notebook(case).metadata.get("casebook", {}).get("needs", [])
        return [n for n in needs if not (machine.has(n) or find_spec(n.replace("-", "_")))]

    def pins(self, lock: str) -> dict[str, str]:
        """Return the versions in one of the lock files."""
        text = (self.locks / lock).read_text(encoding="utf-8-sig")
        found = re.findall(r"(?m)^(\S+)==(\S+)", text)
        return {name.lower().replace("_", "-"): version for name, version in found}

    def uses_gpu(self, case: str) -> bool:
        """Return whether a case needs a GPU. It does unless its metadata says otherwise."""
        return bool(self.notebook(case).metadata.get("casebook", {}).get("gpu", True))


def check_writable(folder: Path, *names: str) -> None:
    """Make the folder, and find out now, not after long work, if these files cannot go in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    for name in names:
        if (folder / name).is_dir():
            raise InputError(f"cannot write {folder / name}: a folder has that name")


def write_notebook(notebook: NotebookNode, path: Path) -> None:
    write_whole(path, (nbformat.writes(notebook) + "\n").encode())


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that no reader ever sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(content)


def copy_tree(source: Path, target: Path, *left_out: str) -> None:
    """Copy a folder, without its hidden files. The copy is writable even if the source is not."""
    ignore = shutil.ignore_patterns(".*", "__pycache__", *left_out)
    shutil.copytree(source, target, ignore=ignore, copy_function=shutil.copyfile)
    for folder, _, _ in os.walk(target):
        os.chmod(folder, os.stat(folder).st_mode | stat.S_IRWXU)


def extract(archive: tarfile.TarFile, members: Iterable[tarfile.TarInfo], folder: str) -> None:
    if hasattr(tarfile, "data_filter"):
        return archive.extractall(folder, members, filter="data")
    # Python has that filter from 3.11.4 on, and Debian 12 has 3.11.2. There, links are left out.
    for member in members:
        path = PurePosixPath(member.name)
        if path.is_absolute() or ".." in path.parts:
            raise tarfile.TarError(f"{member.name} lies outside the archive's folder")
        if member.isfile():
            archive.extract(member, folder, set_attrs=False)
    return None
