"""A Jupyter kernel that never outlives its run."""

import ast
import json
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty
from typing import Any, ClassVar

from jupyter_client import AsyncKernelManager, BlockingKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_core.utils import run_sync

from helpers.runtime import machine, usage
from helpers.runtime.process import kill_tree

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def importing(package: Path) -> dict[str, str]:
    """Return the environment for a process that must import this copy of `helpers`."""
    path = [str(package.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)}


class Kernel(AsyncKernelManager):
    """A kernel of this very Python, whatever kernels the user has registered.

    `stopped` says why it was killed: "timed out" or "interrupted". With a `folder`, it
    reports there what each cell uses and makes.
    """

    running: ClassVar[set["Kernel"]] = set()

    def __init__(self, package: Path, folder: Path | None = None, **options: Any) -> None:
        specs = KernelSpecManager(kernel_dirs=[])
        if sys.platform == "linux":
            # Jupyter picks free ports, and the kernel binds them a second later: another run may
            # take one meanwhile. These sockets have a name of their own, and leave no file.
            options = {"transport": "ipc", "ip": f"@casebook-{uuid.uuid4().hex}"} | options
        super().__init__(kernel_name="python3", kernel_spec_manager=specs, **options)
        self.package, self.folder = package, folder
        self.stopped: str | None = None
        self.clients: list[Any] = []

    def client(self, **options: Any) -> Any:
        """Return a new client, and keep it: papermill never closes its sockets and threads."""
        self.clients.append(super().client(**options))
        return self.clients[-1]

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        options["extra_arguments"] = ["--HistoryManager.enabled=False", "--log-level=ERROR"]
        env = machine.KEEP_AUTOTUNING | importing(self.package)
        if self.folder:
            options["extra_arguments"].append("--ext=helpers.publish.run.kernel_hooks")
            env[usage.RUN_FOLDER] = str(self.folder)
            env["PYTHONPATH"] = f"{self.folder}{os.pathsep}{env['PYTHONPATH']}"  # see file_watch
        await super().start_kernel(**options | {"env": env})
        if self.stopped:
            self.stop(self.stopped)

    def stop(self, reason: str) -> None:
        """Kill the kernel and whatever it started. papermill then saves what it has."""
        self.stopped = reason
        if pid := getattr(self.provisioner, "pid", None):
            kill_tree(pid)
        if group := getattr(self.provisioner, "pgid", None):
            with suppress(ProcessLookupError):  # orphans have left the tree, but not the group
                os.killpg(group, signal.SIGKILL)

    def evaluate(self, expression: str) -> Any:
        """Return the JSON value of an expression in the kernel, or None if it cannot answer."""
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
def stopping_on_signals(stopped: threading.Event | None = None) -> Iterator[None]:
    """Make Ctrl-C and the like kill every kernel. Outside the main thread, do nothing."""

    def stop(*_: Any) -> None:
        if stopped:
            stopped.set()
        for kernel in list(Kernel.running):
            kernel.stop("interrupted")

    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    cleanup.callback(signal.signal, number, signal.signal(number, stop))
        yield


@contextmanager
def guarded_kernel(
    package: Path,
    timeout: float,
    folder: Path | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[Kernel]:
    """Yield a kernel that is killed at the deadline, on a signal, and at the end in any case."""
    kernel, over, deadline = Kernel(package, folder), threading.Event(), clock() + timeout

    def watch() -> None:
        while not over.wait(max(0.05, deadline - clock())):
            if clock() >= deadline:
                return kernel.stop("timed out")

    Kernel.running.add(kernel)
    with stopping_on_signals():
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield kernel
        finally:
            over.set()
            Kernel.running.discard(kernel)
            if kernel.has_kernel:
                run_sync(kernel.shutdown_kernel)(now=True)
            for client in kernel.clients:
                client.stop_channels()
