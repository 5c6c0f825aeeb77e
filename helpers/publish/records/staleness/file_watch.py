"""Note which of a project's source files a run loads, in its kernel and every Python under it.

A copy of this file in the run's folder is the `sitecustomize` of those processes. It uses only the
standard library. Python's audit events show every route to a file, and change no code.
"""

import json
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from typing import Any

SETTINGS, LOG, COPIES = "watched.json", "files", "loaded-files"  # in the run's folder
LOADED, WRITTEN, UNMARKED, COMMAND = "loaded", "written", "unmarked", "command"
RUN_EVENT = "casebook.run"  # raised with a path, for code that runs with no event of Python's own
MARK = "__casebook_note__"  # a module of `helpers` that reports its own use has this name in it
SUFFIXES = (".py", ".pyx", ".ipy", ".sh", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".ptx")
DROPS_THE_PATH = r"(?<!\S)-[a-zA-Z]*[IES]|\benv -|PYTHONPATH"  # as `python -I` and `env -i` do
NOT_OURS = ("_build", "__pycache__", "site-packages", "dist-packages", "node_modules")


def is_foreign(folder: str) -> bool:
    """Return whether a folder in a project holds an environment, a cache or build output."""
    name = os.path.basename(folder)
    marks = (os.path.join(folder, mark) for mark in ("pyvenv.cfg", "conda-meta"))
    is_python = folder == sys.base_prefix or any(map(os.path.exists, marks))
    return name.startswith(".") or name in NOT_OURS or is_python


def name_under(root: str, path: str) -> str:
    """Return a file's path from the real path `root`, or "" if it is outside or foreign."""
    for full in (os.path.abspath(path), os.path.realpath(path)):
        if full.startswith(root + os.sep):
            parts = full[len(root) + 1 :].split(os.sep)
            folders = (os.path.join(root, *parts[:end]) for end in range(1, len(parts)))
            return "" if any(map(is_foreign, folders)) else "/".join(parts)
    return ""


class Watch:
    """An audit hook's handlers. For each new event they log a kind and a text, as JSON."""

    def __init__(self, folder: str, root: str, package: str) -> None:
        self.folder, self.root, self.package = folder, root, package
        self.seen: set[tuple[str, str]] = set()
        self.handlers: dict[str, Callable[..., None]] = {
            "exec": self.executed,
            "open": self.opened,
            "os.rename": lambda _, target, *__: self.opened(target, None, os.O_TRUNC),
            "import": lambda _, extension, *__: self.file(LOADED, extension),
            "ctypes.dlopen": lambda library: self.file(LOADED, library),
            RUN_EVENT: lambda path: self.file(LOADED, path),
            "os.system": lambda line: self.started([line]),
            "os.exec": lambda _, words, env: self.started(words, None, env),
            "os.posix_spawn": lambda _, words, env: self.started(words, None, env),
            "subprocess.Popen": lambda _, words, cwd, env: self.started(words, cwd, env),
        }

    def executed(self, code: Any) -> None:
        path = getattr(code, "co_filename", "<unknown>")
        is_library = "/site-packages/" in path and not path.startswith(self.package)
        if is_library or path.startswith("<"):  # nearly every event, so look no further
            return
        if not (name := name_under(self.package, path)):
            self.file(LOADED, path)
        elif MARK not in code.co_names:
            self.log(UNMARKED, name)

    def opened(self, path: Any, _: Any, flags: int) -> None:
        if not isinstance(path, int) and os.fsdecode(path).endswith(SUFFIXES):
            self.file(WRITTEN if flags & (os.O_TRUNC | os.O_EXCL) else LOADED, path)

    def started(self, words: Any, cwd: Any = None, env: Any = None) -> None:
        """Log a command, and whether a Python that it starts will be watched too."""
        words = [os.fsdecode(word) for word in words]
        path = str((os.environ if env is None else env).get("PYTHONPATH"))
        watched = self.folder in path and not re.search(DROPS_THE_PATH, " ".join(words))
        folder = os.path.abspath(os.fsdecode(cwd or "."))
        self.log(COMMAND, {"words": words, "folder": folder, "watched": watched})

    def file(self, kind: str, path: Any) -> None:
        if not path or (kind, path := os.path.abspath(os.fsdecode(path))) in self.seen:
            return
        if kind == LOADED and not os.path.isfile(path):
            return
        self.seen.add((kind, path))
        if path.startswith(self.folder) or name_under(self.package, path):
            return
        if name := name_under(self.root, path):
            self.log(kind, name)
            if kind == LOADED:
                self.keep_copy(path, name)

    def keep_copy(self, path: str, name: str) -> None:
        """Keep the file as it was first loaded, since its author may edit it during the run."""
        copy = os.path.join(self.folder, COPIES, name)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        with open(path, "rb") as original, open(copy, "xb") as kept:
            kept.write(original.read())

    def log(self, kind: str, text: Any) -> None:
        with open(os.path.join(self.folder, LOG), "a", encoding="utf-8") as log:
            log.write(json.dumps([kind, text]) + "\n")


def start() -> None:
    folder = os.path.dirname(__file__)
    with open(os.path.join(folder, SETTINGS), encoding="utf-8") as file:
        handlers = Watch(folder, **json.load(file)).handlers

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            try:  # noqa: SIM105
                handlers[event](*arguments)
            except (OSError, TypeError, ValueError):
                pass  # the copy exists, the run is over, or the call itself is about to raise

    # torch.compile passes over frames of the import system, which it knows by their file's name.
    hook.__code__ = hook.__code__.replace(co_filename="<frozen importlib, watched>")
    sys.addaudithook(hook)
    later = sys.path[sys.path.index(folder) + 1 :]
    if (spec := PathFinder.find_spec("sitecustomize", later)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    start()
