"""A Jupyter kernel that never outlives its run."""

import ast
import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty
from typing import Any

from jupyter_client import AsyncKernelManager, BlockingKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_core.utils import run_sync

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def importing(package: Path) -> dict[str, str]:
    """The environment for a process that must import this copy of `helpers`."""
    path = [str(package.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)}


class Kernel(AsyncKernelManager):
    """A kernel of this very Python, whatever kernels the user has registered.

    `stopped` says why it was killed: "timed out" or "interrupted".
    """

    def __init__(self, package: Path, **options: Any) -> None:
        specs = KernelSpecManager(kernel_dirs=[])
        super().__init__(kernel_name="python3", kernel_spec_manager=specs, **options)
        self.package = package
        self.stopped: str | None = None

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        options["extra_arguments"] = ["--HistoryManager.enabled=False", "--log-level=ERROR"]
        await super().start_kernel(**options | {"env": importing(self.package)})
        if self.stopped:
            self.stop(self.stopped)

    def stop(self, reason: str) -> None:
        """Kill the kernel and whatever it started. papermill then saves what it has."""
        self.stopped = reason
        if group := getattr(self.provisioner, "pgid", None):
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)

    def evaluate(self, expression: str) -> Any:
        """The JSON value of an expression in the kernel, or None if it cannot answer."""
        if self.stopped or not run_sync(self.is_alive)():
            return None
        client = BlockingKernelClient()
        client.load_connection_info(self.get_connection_info())
        client.start_channels()
        try:
            asked = {"value": f"__import__('json').dumps({expression})"}
            reply = client.execute("", silent=True, user_expressions=asked, reply=True, timeout=60)
            answer = reply["content"]["user_expressions"]["value"]
            return json.loads(ast.literal_eval(answer["data"]["text/plain"]))
        except (KeyError, Empty, TimeoutError):
            return None
        finally:
            client.stop_channels()


@contextmanager
def guarded_kernel(package: Path, timeout: float) -> Iterator[Kernel]:
    """A kernel that is killed at the deadline, on a signal, and at the end in any case."""
    kernel = Kernel(package)
    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    old = signal.signal(number, lambda *_: kernel.stop("interrupted"))
                    cleanup.callback(signal.signal, number, old)
        deadline = threading.Timer(timeout, kernel.stop, ["timed out"])
        deadline.start()
        cleanup.callback(deadline.cancel)
        try:
            yield kernel
        finally:
            if kernel.has_kernel:
                run_sync(kernel.shutdown_kernel)(now=True)
