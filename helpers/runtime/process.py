"""Run a command and capture its output in memory, so that a full disk cannot lose any."""

import math
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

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
    command: Sequence[str], variables: Mapping[str, str], timeout: float | None = None
) -> Ended:
    """Run a command with no shell and no input. A time-out or Ctrl-C ends its children too."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    pipe, timed_out = subprocess.PIPE, False
    with subprocess.Popen(
        command, env=variables, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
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
                    _kill_family(process.pid)
        finally:
            if process.poll() is None:
                _kill_family(process.pid)
    texts = (output.decode(errors="backslashreplace") for output in (stdout, stderr))
    return Ended(None if timed_out else process.returncode, *texts)


def _kill_family(pid: int) -> None:
    parent = psutil.Process(pid)
    for one in (parent, *parent.children(recursive=True)):
        with suppress(psutil.Error):
            one.kill()
