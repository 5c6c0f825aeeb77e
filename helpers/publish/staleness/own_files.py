"""Find a project's own source files, from the code or the commands that name them."""

import ast
import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from helpers.publish.project import Project
from helpers.publish.staleness.file_watch import SUFFIXES, is_foreign, name_under

IMPORT_FOLDERS = (".", "notebooks", "src")
FILE = re.compile(rf"[\w./+-]+(?:{'|'.join(map(re.escape, (*SUFFIXES, '.ipynb')))})\b")
MODULE = re.compile(
    r"(?:\bimport |(?<![\w-])-m'?,? |(?:import_module|__import__|run_module)\()"
    r"\s*['\"]?([\w.]+(?: as \w+)?(?:, *[\w.]+(?: as \w+)?)*)"
)
FROM_MODULE = re.compile(r"\bfrom\s+([\w.]+)\s+import\s+(\([^)]*\)|[\w, *]+)")


class OwnFiles:
    """A file's name is its path from the project's root. `helpers` is no part of these."""

    def __init__(self, project: Project) -> None:
        self.root, self.package = project.root.resolve(), project.package.resolve()
        self.folders = [self.root / folder for folder in IMPORT_FOLDERS]

    def name_of(self, path: Path) -> str:
        """Return a file's name, or "" if it is not one of the project's own."""
        if not os.path.isfile(path) or path.resolve().is_relative_to(self.package):
            return ""
        return name_under(str(self.root), str(path))

    def names_of(self, paths: Iterable[Path]) -> set[str]:
        return set(map(self.name_of, paths)) - {""}

    @cached_property
    def modules(self) -> list[Path]:
        """Every Python file of the project, wherever it is."""
        found = []
        for folder, inner, files in os.walk(self.root):
            paths = [Path(folder, name) for name in sorted(inner)]
            inner[:] = [p.name for p in paths if p != self.package and not is_foreign(str(p))]
            found += [Path(folder, name) for name in sorted(files) if name.endswith(".py")]
        return [path for path in found if path.is_file()]

    def imported_as(self, module: str, beside: Iterable[Path] = ()) -> Iterator[Path]:
        """Yield the files that importing a module may run, those of its packages included."""
        parts = module.strip(".").split(".")
        for folder in (*beside, *self.folders):
            for end in range(1, len(parts) + 1):
                stem = folder.joinpath(*parts[:end])
                yield from filter(os.path.isfile, [Path(f"{stem}.py"), stem / "__init__.py"])

    def named_in(self, text: str, folder: Path) -> set[Path]:
        """Return the files that some code or a command, run in a folder, imports or names."""
        paths = {base / name for name in FILE.findall(text) for base in (folder, *self.folders)}
        for module in modules_in(text):
            paths.update(self.imported_as(f"{module}.__main__", [folder, self.package.parent]))
        return {Path(os.path.abspath(path)) for path in paths if os.path.isfile(path)}

    def with_their_imports(self, paths: Iterable[Path]) -> set[Path]:
        """Return these files, and all that the project's own among them import or include."""
        found, todo = set(), list(paths)
        while todo:
            if (path := todo.pop()) not in found:
                found.add(path)
                if self.name_of(path) and path.suffix in SUFFIXES:
                    todo += self.named_in(path.read_text("utf-8", "replace"), path.parent)
        return found

    def mentioned_by(self, statements: list[ast.stmt], libraries: Collection[str]) -> set[str]:
        """Return the files that a notebook's code may run, wherever it points `sys.path`."""
        text = "\n".join(map(ast.unparse, statements)).replace("\\n", "\n")
        paths = self.named_in(text, self.root)
        scripts = {Path(name).name for name in FILE.findall(text)}
        tops = {module.partition(".")[0] for module in modules_in(text)} - {"", *libraries}
        tops = {top for top in tops if not self.is_library(top)}
        for path in self.modules if scripts or tops else []:
            parts = path.relative_to(self.root).with_suffix("").parts
            if path.name in scripts or tops.intersection(parts):
                paths.add(path)
        return self.names_of(paths)

    def is_library(self, module: str) -> bool:
        """Return whether a top-level module is installed here, and is not the project's own."""
        try:
            spec = find_spec(module)
        except ValueError:  # it is loaded, with no spec
            return True
        if spec is None:
            return False
        places = spec.submodule_search_locations or (
            [str(spec.origin)] if spec.has_location else []
        )
        return not any(name_under(str(self.root), str(place)) for place in places)


def modules_in(text: str) -> set[str]:
    """Return what may be the names of modules that code or a command imports."""
    modules = set()
    for package, names in FROM_MODULE.findall(text):
        modules |= {package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))}
    for names in MODULE.findall(FROM_MODULE.sub("", text)):
        modules |= set(re.findall(r"[\w.]+", names))
    return modules
