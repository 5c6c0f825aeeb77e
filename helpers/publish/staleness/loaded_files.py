"""Start `file_watch` for a run, and turn its log into the files that the run rests on."""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from helpers.publish.staleness import file_watch
from helpers.publish.staleness.own_files import OwnFiles
from helpers.runtime import usage


class Loaded(NamedTuple):
    """What a run loaded from its project.

    Attributes:
        files: Each of the author's own files, by name, and where its content as loaded is.
        generated: The files that the run wrote before it loaded them.
        unwatched: An id for each module of `helpers` that ran without reporting its functions.
    """

    files: dict[str, Path]
    generated: set[str]
    unwatched: set[str]


def watch_files(own: OwnFiles, folder: Path) -> None:
    """Make every Python with this folder on its `PYTHONPATH` log there what it loads."""
    settings = {"root": str(own.root), "package": str(own.package)}
    (folder / file_watch.SETTINGS).write_text(json.dumps(settings), encoding="utf-8")
    (folder / file_watch.LOG).touch()
    shutil.copyfile(file_watch.__file__, folder / "sitecustomize.py")


def loaded_files(own: OwnFiles, folder: Path, size: int | None) -> Loaded:
    """Return what the first `size` bytes of the log in a run's folder show."""
    first: dict[str, str] = {}  # whether each file was first loaded, or first written
    loaded, unmarked = set(), set()
    for line in (folder / file_watch.LOG).read_bytes()[:size].split(b"\n")[:-1]:
        kind, subject = json.loads(line)
        if kind == file_watch.UNMARKED:
            unmarked.add(own.package / subject)
        elif kind == file_watch.COMMAND:
            paths = _run_by(own, **subject)
            unmarked |= set() if subject["watched"] else paths
            for name in own.names_of(paths):
                first.setdefault(name, file_watch.LOADED)
                loaded.add(name)
        else:
            first.setdefault(subject, kind)
            loaded |= {subject} if kind == file_watch.LOADED else set()
    generated = {name for name in loaded if first[name] == file_watch.WRITTEN}
    files = {}
    for name in loaded - generated:
        if (own.root / name).is_file():  # or else it was the run's own scratch
            copy = folder / file_watch.COPIES / name
            files[name] = copy if copy.is_file() else own.root / name
    inside = [path for path in unmarked if path.is_relative_to(own.package)]
    modules = [path.relative_to(own.package).with_suffix("").parts for path in inside]
    names = [".".join(("helpers", *parts)).removesuffix(".__init__") for parts in modules]
    return Loaded(files, generated, {f"{name}:{usage.WHOLE}" for name in names})


def _run_by(own: OwnFiles, words: list[str], folder: str, watched: bool) -> set[Path]:
    """Return the files that a command may run without logging them: it may be no Python at all."""
    given = [words[0], *(word for word in words if word.endswith(file_watch.SUFFIXES))]
    paths = {Path(os.path.abspath(os.path.join(folder, word))) for word in given}
    paths |= own.named_in(" ".join(words), Path(folder))
    unlogged = [path for path in paths if not (watched and path.suffix == ".py")]
    return paths | own.with_their_imports(unlogged)
