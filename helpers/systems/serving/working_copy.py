"""Write a copy of the stack's source into a folder, with edits, and import it from there."""

import importlib.util
import itertools
import linecache
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).with_name("stack")
FILES = {
    "loader": "weight_loader.py",
    "model": "served_model.py",
    "batching": "batcher.py",
    "cache": "kv_cache.py",
    "kernel": "block_kernels.py",
    "sampler": "token_sampler.py",
}
_imports = itertools.count()


def write_stack(folder: Path, edits: Iterable[tuple[str, tuple[str, str]]]) -> None:
    """Each edit is a component, with the old and the new text for one place in its file."""
    texts = {path.name: path.read_text(encoding="utf-8") for path in sorted(SOURCE.glob("*.py"))}
    for component, (old, new) in edits:
        name = FILES[component]
        if texts[name].count(old) != 1:
            raise RuntimeError(f"the source in {SOURCE} has been changed; restore it")
        texts[name] = texts[name].replace(old, new)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        relative = text.replace("from helpers.systems.serving.stack.", "from .")
        (folder / name).write_text(relative, encoding="utf-8")


def import_server(folder: Path) -> Any:
    """The copy's `Server` class, from its files as they are now."""
    # Python's caches go by size and time, and can miss a quick edit of one character.
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    linecache.checkcache()
    name = f"serving_stack_{next(_imports)}"
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{name}.server").Server
