"""The author's own files, which are all of a project's code but `helpers`, and their digests."""

import ast
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from helpers.publish.notebooks import (
    canonical,
    code_cells,
    code_of,
    digest,
    measures,
    read_notebook,
    statements_of,
    tags,
)
from helpers.publish.project import Project
from helpers.publish.records.staleness.definitions import Package
from helpers.publish.records.staleness.file_watch import SUFFIXES, is_foreign, name_under
from helpers.publish.records.staleness.steps import Step
from helpers.publish.records.staleness.syntax import Reading, Target, Use, imports_in
from helpers.runtime.errors import InputError

IMPORT_FOLDERS = (".", "notebooks", "src")
FILE = re.compile(rf"[\w./+-]+(?:{'|'.join(map(re.escape, (*SUFFIXES, '.ipynb')))})\b")
IMPORT = re.compile(
    r"(?:\bimport |(?<![\w-])-m'?,? |(?:import_module|__import__|run_module)\()"
    r"\s*['\"]?([\w.]+(?: as \w+)?(?:, *[\w.]+(?: as \w+)?)*)"
)
FROM_IMPORT = re.compile(r"\bfrom\s+([\w.]+)\s+import\s+(\([^)]*\)|[\w, *]+)")

LOOK_UPS = {"getattr", "globals", "locals", "vars", "eval", "exec", "__dict__", "getmembers"}


class OwnFiles:
    """A project's source files outside `helpers`, each named by its path from the root."""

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
    for package, names in FROM_IMPORT.findall(text):
        modules |= {package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))}
    for names in IMPORT.findall(FROM_IMPORT.sub("", text)):
        modules |= set(re.findall(r"[\w.]+", names))
    return modules


def own_code_of(
    own: OwnFiles,
    loaded: Mapping[str, Path],
    generated: Collection[str],
    source: NotebookNode,
    steps: list[Step],
) -> dict[str, Any]:
    """Return a record's `own_code`. `loaded` gives each file as it was when the run loaded it."""
    trees = _trees(loaded)
    notebook = [statement for cell in code_cells(source) for statement in statements_of(cell)]
    named = {path for code in (notebook, *trees.values()) for path in _dotted_names(code)}
    by_function = sorted(name for name in trees if _is_used_by_name(name, named))
    return {
        "files": _digests(loaded, by_function, steps),
        "by_function": by_function,
        "generated": sorted(generated),
        "imported": sorted(_imported(own, source).difference(generated)),
    }


def uses_of_helpers(loaded: Mapping[str, Path], package: Package) -> list[Use]:
    """Return what these files take from `helpers`. A run cannot see a constant being used."""
    uses = []
    for tree in _trees(loaded).values():
        imports = imports_in(tree)
        uses += Reading(tree, partial(package.resolve_with, imports)).uses
        targets = (package.resolve_with(imports, path, True) for path in imports.values())
        uses += [Use(target.id, called=True) for target in targets if target.id]
    return uses


def changed_files(
    own: OwnFiles, then: Mapping[str, Any], source: NotebookNode, steps: list[Step]
) -> list[str]:
    """Return the files that differ from the run's, are gone, or are imported now and were not."""
    paths = {name: own.root / name for name in then["files"] if (own.root / name).is_file()}
    now = _digests(paths, then["by_function"], steps)
    changed = {name for name, code in then["files"].items() if now.get(name) != code}
    imported = _imported(own, source).difference(then["generated"])
    return sorted(changed | imported.symmetric_difference(then["imported"]))


def unfollowed_files(own: OwnFiles, run: NotebookNode, source: NotebookNode) -> list[str]:
    """Return what a run with no `own_code` may have loaded from the project.

    A module that the run imported, and that is now nowhere, may have been the project's too.
    """
    cells = [cell for cell in code_cells(run) if "exercise" not in tags(cell)]
    statements = [statement for cell in cells for statement in statements_of(cell)]
    wants = source.metadata.get("casebook", {})
    packages = [
        name for key in ("needs", "gpu_needs", "gpu_optional") for name in wants.get(key, [])
    ]
    packages += run.metadata.casebook.environment.get("packages", {})
    known = {"helpers", *(name.replace("-", "_") for name in packages)}
    if found := own.mentioned_by(statements, known):
        return sorted(found)
    tops = {module.partition(".")[0] for module in _modules_of(cells)} - known
    return sorted(top for top in tops if top and not own.is_library(top))


def is_own_code(stored: Any) -> bool:
    """Return whether a record's `own_code` has the shape that `own_code_of` gives it."""
    match stored:
        case {"files": dict(), "by_function": list(a), "generated": list(b), "imported": list(c)}:
            return all(isinstance(name, str) for name in (*a, *b, *c))
    return False


def _modules_of(cells: Iterable[NotebookNode]) -> list[str]:
    """Return the dotted paths that cells import unconditionally."""
    paths = []
    for statement in (statement for cell in cells for statement in statements_of(cell)):
        if isinstance(statement, ast.Import):
            paths += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            paths += imports_in([statement]).values()
    return paths


def _imported(own: OwnFiles, notebook: NotebookNode) -> set[str]:
    """Return the files that measuring cells import. An import alone can patch a library."""
    modules = _modules_of(filter(measures, notebook.cells))
    return own.names_of(path for module in modules for path in own.imported_as(module))


def _digests(
    files: Mapping[str, Path], by_function: Collection[str], steps: list[Step]
) -> dict[str, str]:
    trees = _trees(files)
    spare = [node for name in by_function for node in trees.get(name, []) if _is_plain(node)]
    forms = [step.reading.form for step in steps]
    forms += [canonical(node) for tree in trees.values() for node in tree if node not in spare]
    scripts = [path for path in files.values() if path.suffix in (".ipynb", ".ipy", ".sh")]
    words = _words([*forms, *(path.read_bytes() for path in scripts)])
    while used := [node for node in spare if vars(node)["name"] in words or words & LOOK_UPS]:
        spare = [node for node in spare if node not in used]
        words |= _words(canonical(used))
    return {
        name: digest("\n".join(ast.unparse(node) for node in trees[name] if node not in spare))
        if name in trees
        else _file_digest(path)
        for name, path in sorted(files.items())
    }


def _file_digest(path: Path) -> str:
    """Return a digest of a notebook's code, or of any other file whatever its line endings."""
    content = path.read_bytes().replace(b"\r\n", b"\n")
    if path.suffix == ".ipynb":
        try:
            content = json.dumps([code for _, code in code_of(read_notebook(path))]).encode()
        except InputError:
            return "unreadable"
    return hashlib.sha256(content).hexdigest()[:16]


def _trees(files: Mapping[str, Path]) -> dict[str, list[ast.stmt]]:
    """Return the statements of each Python file that parses."""
    trees = {}
    for name, path in files.items():
        try:
            if name.endswith(".py"):
                trees[name] = ast.parse(path.read_bytes()).body
        except (SyntaxError, ValueError):
            continue
    return trees


def _is_plain(node: ast.stmt) -> bool:
    """Return whether a statement defines a function that can only be reached by its name."""
    if not isinstance(node, ast.FunctionDef) or node.decorator_list:
        return False
    has_call = any(isinstance(part, ast.Call) for part in ast.walk(node.args))
    return node.name.isascii() and not node.name.startswith("__") and not has_call


def _is_used_by_name(file: str, named: Collection[str]) -> bool:
    """Return whether code takes names from a module, and never hands on the module itself."""
    module = Path(file.removesuffix("/__init__.py")).stem
    paths = [path.split(".") for path in named]
    return any(module in path for path in paths) and not any(path[-1] == module for path in paths)


def _dotted_names(code: list[ast.stmt]) -> Iterator[str]:
    """Yield each imported name that the code uses, by its full dotted path."""
    found: list[str] = []
    Reading(code, partial(_resolved, imports_in(code), found))
    return iter(found)


def _resolved(imports: Mapping[str, str], found: list[str], path: str, imported: bool) -> Target:
    root, dot, rest = path.partition(".")
    if imported or root in imports:
        found.append(path if imported else imports[root] + dot + rest)
    return Target(path)


def _words(forms: list[Any]) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r"\\+[nt]", " ", ascii(forms))))
