"""Run a notebook's present cells on a run's data, with no kernel and nothing measured.

The build starts this file with some folders, each of which holds a job. Every job gets a process
of its own, forked once the libraries are loaded, and leaves its result in its folder.
"""

import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
from base64 import b64encode
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from helpers.publish.records.record_data import decode
from helpers.runtime import machine
from helpers.runtime.text import in_short

JOB, RESULT = "job.json", "result.json"
SECONDS = 300  # for one chapter's present cells

outputs: list[dict[str, Any]] = []  # those of the cell that is running


class Stream:
    def write(self, text: str) -> int:
        if outputs and outputs[-1]["output_type"] == "stream":
            outputs[-1]["text"] += text
        elif text:
            outputs.append({"output_type": "stream", "name": "stdout", "text": text})
        return len(text)

    def flush(self) -> None:
        pass


class Publisher(DisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, *args: Any, **options: Any) -> None:
        outputs.append({"output_type": "display_data", "data": data, "metadata": metadata or {}})


class LastValue(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        outputs.append({"output_type": "display_data", "data": format_dict, "metadata": md_dict})


class Shell(InteractiveShell):
    def enable_gui(self, gui: Any = None) -> None:
        """Do nothing: figures are drawn inline, so there is no window to keep alive."""

    def _showtraceback(self, *arguments: Any) -> None:
        """Do nothing: the build reports an error itself, in one line."""


class Presenter:
    """What the next present cell may use: the data so far, and the notebook's imports."""

    def __init__(self, job: dict[str, Any]) -> None:
        config = Config(HistoryManager={"enabled": False})
        self.shell = Shell.instance(
            config=config, display_pub_class=Publisher, displayhook_class=LastValue
        )
        self.classes: dict[str, list[str]] = job["classes"]
        self.data: dict[str, Any] = {}  # each is decoded when a cell first names it
        self.imports: dict[str, list[str]] = {}

    def receive(self, data: dict[str, Any], imports: list[list[str]]) -> None:
        """Take in what a measuring cell made."""
        for name in data:
            self.shell.user_ns.pop(name, None)
        self.data |= data
        for name, statement in imports:
            self.imports.setdefault(name, []).append(statement)

    def present(self, source: str, names: list[str], deleted: list[str]) -> str:
        """Run one cell, and return its error, or "" if it has none."""
        known, failed = self.shell.user_ns, {}
        for name in ["*", *names]:
            try:
                if "value" in (self.data.get(name) or {}):
                    known[name] = decode(self.data.pop(name)["value"], self._classes)
                for statement in [] if name in self.data else self.imports.pop(name, []):
                    exec(statement, known)
            except Exception as error:  # it matters only if the cell really reaches the name
                failed[name] = in_short(error)
        for name in deleted:  # a record has no value for what is only deleted
            known.setdefault(name, None)
        with redirect_stdout(Stream()):
            result = self.shell.run_cell(source)
        problem = result.error_before_exec or result.error_in_exec
        if isinstance(problem, NameError) and (name := problem.name or ""):
            left_out = (self.data.get(name) or {}).get("left out")
            if name in failed:
                return f"it needs {name}, and loading that gives {failed[name]}"
            reason = left_out or "no measuring cell before it sets that name"
            return f"it reaches for {name}, which is not in the record: {reason}"
        return in_short(problem) if problem else ""

    def _classes(self, module: str, name: str) -> Iterator[type]:
        """Yield each class of `helpers` with this name. No other package's is ever imported."""
        if not module.startswith("helpers."):
            return
        for home in sorted(self.classes.get(name, []), key=lambda home: home != module):
            try:
                yield getattr(import_module(home), name)
            except ModuleNotFoundError as error:  # a system's module may need its library
                if home == module or (error.name or "").startswith("helpers"):
                    raise


def work(folder: Path) -> None:
    from ipywidgets import Widget

    from helpers.chapter import claim_cards, replay

    signal.alarm(SECONDS)
    job = json.loads((folder / JOB).read_bytes())
    (folder / "empty").mkdir()
    os.chdir(folder / "empty")
    sys.path += job["folders"]  # for the author's own modules
    presenter, cells = Presenter(job), {}
    replay.claims.update(job["claims"])
    replay.environment.update(job["environment"])
    for cell in job["cells"]:
        outputs.clear()
        presenter.receive(cell["data"], cell["imports"])
        for claim in cell["reworded"]:
            claim_cards.show_claim(claim)
        source = cell["source"]
        error = presenter.present(source, cell["names"], cell["deleted"]) if source else ""
        cells[cell["id"]] = {"outputs": list(outputs), "error": error}
    widgets = Widget.get_manager_state(drop_defaults=True)["state"]
    text = json.dumps({"cells": cells, "widgets": widgets}, default=_as_text)
    (folder / RESULT).write_text(text, encoding="utf-8")


def _as_text(value: Any) -> Any:
    """Return an image's bytes in base 64, as a notebook holds them, or else a list."""
    return b64encode(value).decode() if isinstance(value, bytes) else list(value)


def main(folders: list[Path]) -> None:
    gc.set_threshold(100_000)  # most of what is made here is libraries, which stay
    with suppress(ImportError):  # a job that needs it will meet the error again, and report it
        from helpers.chapter import claim  # noqa: F401
    gc.freeze()  # or each job's collector would copy all of that memory
    running: dict[Any, Any] = {}
    for folder in folders:
        if len(running) >= machine.cores():
            running.pop(multiprocessing.connection.wait(list(running))[0]).join()
        process = multiprocessing.get_context("fork").Process(target=work, args=[folder])
        process.start()
        running[process.sentinel] = process
    for process in running.values():
        process.join()


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
