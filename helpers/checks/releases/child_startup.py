"""What each Python runs first under a release: a copy of this file is its `sitecustomize`.

It makes the release's modules come from the release, and notes what became of their imports. It
uses only the standard library, and reads `settings.json` from the folder that it was copied to.
"""

import json
import os
import site
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, module_from_spec
from types import ModuleType
from typing import Any

HERE = os.path.dirname(__file__)


def note(**facts: Any) -> None:
    if os.path.isdir(HERE):  # a process may outlive its command
        with open(os.path.join(HERE, "notes"), "a", encoding="utf-8") as notes:
            notes.write(json.dumps(facts) + "\n")


def keep_bytecode(loader: Any) -> None:
    """Write bytecode even under PYTHONDONTWRITEBYTECODE, and replace any that is damaged.

    pip compiled nothing, so each run would otherwise compile the whole release.
    """
    get_code = loader.get_code

    def writing(name: str) -> Any:
        setting, sys.dont_write_bytecode = sys.dont_write_bytecode, False
        try:
            return get_code(name)
        except (EOFError, ValueError, TypeError, ImportError):  # a full disk can cut a .pyc short
            with suppress(OSError):
                os.remove(cache_from_source(loader.path))
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        finally:
            sys.dont_write_bytecode = setting

    if isinstance(loader, SourceFileLoader):
        loader.get_code = writing  # type: ignore[method-assign, assignment]


def unhook_editable_installs(names: Iterable[str]) -> None:
    """Stop setuptools' import hook from supplying a checkout's submodules to a release."""
    for finder in sys.meta_path:
        if getattr(finder, "__module__", "").startswith("__editable__"):
            for name in names:
                vars(sys.modules[finder.__module__]).get("MAPPING", {}).pop(name, None)


class Finder:
    """Stands before the working directory, where a checkout of the same package may lie."""

    def __init__(self, homes: dict[str, str], folders: list[str]) -> None:
        self.homes, self.folders = homes, tuple(folder + os.sep for folder in folders)
        self.folder = self.folders[0]  # the release's own

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.homes:
            path = [self.homes[name]]
        elif not any(str(one).startswith(self.folders) for one in path or ()):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader and str(spec.origin).startswith(self.folders):
            keep_bytecode(spec.loader)
        if spec and spec.loader and str(spec.origin).startswith(self.folder):
            if name in self.homes:
                note(imported=name)
            for step in ("create_module", "exec_module", "get_code"):
                self.watch(spec.loader, step, name)
        return spec

    def watch(self, loader: Any, step: str, name: str) -> None:
        unwatched = getattr(loader, step)

        def watched(argument: Any) -> Any:
            try:
                return unwatched(argument)
            except Exception as error:
                self.note_failure(name, error)
                raise

        # `warnings` passes over frames of the import system, which it knows by their file's name.
        watched.__code__ = watched.__code__.replace(co_filename="<importlib._bootstrap, watched>")
        setattr(loader, step, watched)

    def note_failure(self, name: str, error: BaseException) -> None:
        """`direct` is false if the release asked for the module itself, and so may do without."""
        callers = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
        direct = not any(file.startswith(self.folder) for file in callers)
        while error.__cause__ and error.__cause__ is not error:
            error = error.__cause__
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        inside = [n for n, f in enumerate(frames) if f.f_code.co_filename.startswith(self.folder)]
        through = [f.f_globals.get("__name__") for f in frames[max(inside, default=-1) + 1 :]]
        through.append(getattr(error, "name", None) if isinstance(error, ImportError) else None)
        owner = getattr(error, "obj", None)  # of an attribute that is missing
        through.append(owner.__name__ if isinstance(owner, ModuleType) else None)
        words = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        note(failed=name, error=words, direct=direct, through=list(filter(None, through)))


def start() -> None:
    with open(os.path.join(HERE, "settings.json"), encoding="utf-8") as file:
        settings = json.load(file)
    unhook_editable_installs(settings["homes"])
    for name in settings["hidden"]:
        sys.modules[name] = None  # type: ignore[assignment]
    sys.meta_path.insert(0, Finder(settings["homes"], settings["folders"]))
    for folder in settings["folders"]:
        site.addsitedir(folder)  # for its .pth files
    note(started=True)
    elsewhere = [folder for folder in sys.path if folder != HERE]
    if (spec := PathFinder.find_spec("sitecustomize", elsewhere)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    start()
