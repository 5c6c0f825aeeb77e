"""Run a command, or call a function, in a child process that cannot outlive its deadline."""

import inspect
import json
import math
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from helpers.runtime.errors import InputError

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Ended:
    """How a command ended, and what it printed."""

    status: int | None  # None after a time-out, and negative after a signal
    stdout: str
    stderr: str

    def __str__(self) -> str:
        if self.status is None:
            return "timed out"
        if self.status < 0:
            return f"killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exit {self.status}"


def run_captured(
    command: Sequence[str | Path],
    variables: Mapping[str, str] | None = None,
    timeout: float | None = None,
    cwd: Path | None = None,
) -> Ended:
    """Run a command with no shell and no input. A time-out or Ctrl-C kills its children too.

    The output is kept in memory, so that a full disk cannot lose any.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    pipe, timed_out = subprocess.PIPE, False
    with subprocess.Popen(
        command, env=variables, cwd=cwd, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
    ) as process:
        try:
            while True:
                had_ended = process.poll() is not None
                try:
                    stdout, stderr = process.communicate(timeout=POLL_SECONDS)
                    break
                except subprocess.TimeoutExpired as so_far:
                    if had_ended:  # a child that outlives it holds the pipes open
                        stdout, stderr = so_far.stdout or b"", so_far.stderr or b""
                        break
                if time.monotonic() > deadline and process.poll() is None:
                    timed_out = True
                    kill_tree(process.pid)
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
    texts = (output.decode(errors="backslashreplace") for output in (stdout, stderr))
    return Ended(None if timed_out else process.returncode, *texts)


def run_streamed(command: Sequence[str | Path], variables: Mapping[str, str] | None = None) -> int:
    """Run a command that prints to this process's terminal, and return its exit status."""
    with subprocess.Popen(command, env=variables) as process:
        try:
            return process.wait()
        finally:
            if process.poll() is None:
                kill_tree(process.pid)


def kill_tree(pid: int) -> None:
    """Kill a process and all of its descendants. Any of them may have ended already."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for one in (parent, *parent.children(recursive=True)):
            with suppress(psutil.Error):
                one.kill()


def in_subprocess(
    function: Callable[..., Any],
    *arguments: Any,
    using: Iterable[Callable[..., Any]] = (),
    timeout: float = 1800,
) -> Any:
    """Call `function` in a new Python, so that a crash cannot take this process with it.

    The child gets its source and that of the functions in `using`, and no other globals, so it
    must do its own imports. The arguments and the result travel as JSON.
    """
    with TemporaryDirectory() as folder:
        script, result = Path(folder, "call.py"), Path(folder, "result.json")
        script.write_text(script_calling(function, arguments, using), encoding="utf-8")
        ended = run_captured([sys.executable, script, result], timeout=timeout)
        if ended.status != 0 or not result.exists():
            last_lines = "\n".join(ended.stderr.splitlines()[-12:])
            raise RuntimeError(f"{function.__name__} gave no result ({ended}):\n{last_lines}")
        return json.loads(result.read_bytes())


def script_calling(
    function: Callable[..., Any], arguments: Sequence[Any], using: Iterable[Callable[..., Any]] = ()
) -> str:
    """Return a script that makes such a call, and writes the result to the file in its argv."""
    try:
        sent = json.dumps(list(arguments))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the arguments must be JSON, such as lists and strings: {error}"
        ) from None
    return "\n".join(
        [
            "from __future__ import annotations",  # they may name what the script does not import
            "import json, sys",
            *map(_source_of, (*using, function)),
            "if __name__ == '__main__':",
            "    _file, sys.path[0] = sys.argv.pop(), ''",
            f"    _result = json.dumps({function.__name__}(*json.loads({sent!r})))",
            "    with open(_file, 'w') as _opened:",
            "        _opened.write(_result)",
        ]
    )


def _source_of(function: Callable[..., Any]) -> str:
    if getattr(function, "__name__", "").isidentifier() and not inspect.ismethod(function):
        with suppress(OSError, TypeError):
            return textwrap.dedent(inspect.getsource(function))
    raise InputError(f"{function!r} must be written with `def`, in a file or a notebook's cell")
