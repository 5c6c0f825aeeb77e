"""Digests of the author's own files that a run loaded: all of the project's code but `helpers`."""

import ast
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from helpers.publish.cells import code_cells, measures, statements_of
from helpers.publish.fingerprint import canonical, code_of, digest
from helpers.publish.project import read_notebook, tags
from helpers.publish.staleness.definitions import Package
from helpers.publish.staleness.measured_code import Step
from helpers.publish.staleness.own_files import OwnFiles
from helpers.publish.staleness.syntax import Reading, Target, Use, imports_in
from helpers.runtime.errors import InputError

LOOK_UPS = {"getattr", "globals", "locals", "vars", "eval", "exec", "__dict__", "getmembers"}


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
