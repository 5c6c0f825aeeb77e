"""Try a change to a library's source without touching the installed package."""

import importlib.util
import inspect
import sys
import tempfile
import weakref
from pathlib import Path
from types import ModuleType

from helpers.runtime import usage


def edited_copy(module: ModuleType, old: str = "", new: str = "") -> ModuleType:
    """Import a private copy of `module` in which the first `old` has become `new`."""
    source = inspect.getsource(module)
    usage.note(f"{module.__name__}:{usage.WHOLE}")
    if old not in source:
        raise ValueError(f"this version of {module.__name__} has no {old!r}")
    folder = tempfile.TemporaryDirectory()  # Triton compiles from a file, and reads it late
    path = Path(folder.name, f"{module.__name__.rpartition('.')[2]}.py")
    path.write_text(source.replace(old, new, 1), encoding="utf-8")
    name = f"{module.__name__}_copy{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    copy = sys.modules[name] = importlib.util.module_from_spec(spec)
    weakref.finalize(copy, folder.cleanup)
    spec.loader.exec_module(copy)
    return copy
