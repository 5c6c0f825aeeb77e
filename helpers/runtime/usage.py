"""Note which functions of this package a run uses, in its kernel and in every process under it.

While `RUN_FOLDER` is set, each function is compiled with one more call at its top. That call adds
the function's name to a file the first time, and after that costs a look-up in a set.
"""

import ast
import builtins
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

RUN_FOLDER = "CASEBOOK_RUN"  # an environment variable, set by the runner
LOG = "usage"
MODULE = "<module>"  # in place of a function's name: the module was imported
WHOLE = "*"  # and here: its source was read, so any part of it may have run

noted: set[str] = set()


def note(name: str) -> None:
    """Note a use of `module:function`."""
    if name not in noted:
        noted.add(name)
        if (folder := os.environ.get(RUN_FOLDER)) and os.path.isdir(folder):
            with open(os.path.join(folder, LOG), "a", encoding="utf-8") as log:
                log.write(f"{name}\n")


# torch.compile then makes the call while it compiles, and leaves nothing of it in the graph.
note._dynamo_marked_constant = True  # type: ignore[attr-defined]


def watch_if_asked() -> None:
    if os.environ.get(RUN_FOLDER):
        vars(builtins)["__casebook_note__"] = note
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("helpers.") else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        note(f"{fullname}:{MODULE}")
        tree = ast.parse(Path(self.path).read_bytes(), self.path)
        _mark(tree, f"{fullname}:")
        tree.body += ast.parse("__casebook_note__").body  # tells it from a file run by its path
        return compile(tree, self.path, "exec", dont_inherit=True)


def _mark(node: ast.AST, prefix: str) -> None:
    """Mark functions and methods. One that is nested in a function counts as part of it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            (call,) = ast.parse(f"__casebook_note__({prefix + child.name!r})").body
            for part in ast.walk(call):
                ast.copy_location(part, child.body[0])
            child.body.insert(0 if ast.get_docstring(child) is None else 1, call)
        else:
            _mark(child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix)
