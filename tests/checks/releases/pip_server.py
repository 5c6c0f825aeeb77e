"""Import pip once, and fork for each request on standard input. It ends when its input does."""

import json
import os
import signal
import site
import sys
from pathlib import Path
from tempfile import TemporaryFile

from pip._internal.cli.main import main
from pip._internal.commands import index, install  # noqa: F401
from pip._internal.metadata import get_default_environment
from pip._internal.network import session  # noqa: F401
from pip._internal.resolution.resolvelib import resolver  # noqa: F401

DEADLINE = 120  # seconds for one request
INSTALLED = ("packaging", "einops")  # all that the tests need pip to see


def shrink_environment(folder):
    """pip reads the metadata of all that is installed, which is most of its time here."""
    for packages in site.getsitepackages():
        if packages in sys.path:
            sys.path.remove(packages)
        for name in INSTALLED:
            for metadata in Path(packages).glob(f"{name}-*.dist-info"):
                (folder / metadata.name).symlink_to(metadata)
    sys.path.append(str(folder))
    list(get_default_environment().iter_all_distributions())  # for what that imports


def run_pip(arguments, variables, folder, stdout, stderr):
    signal.alarm(DEADLINE)
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    status = 2
    try:
        status = main(arguments)
    finally:
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    shrink_environment(Path(sys.argv[1]))
    for line in sys.stdin:
        with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
            if not (child := os.fork()):
                run_pip(*json.loads(line), stdout, stderr)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            stdout.seek(0)
            stderr.seek(0)
            print(json.dumps([status, stdout.read(), stderr.read()]), flush=True)
