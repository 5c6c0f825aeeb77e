"""Have the machine to oneself, when `casebook run --jobs` runs other chapters beside this one."""

import os
from pathlib import Path

from filelock import FileLock

from helpers.runtime.usage import RUN_FOLDER

# Two locks in the run's folder. A process holds REQUEST while it waits to be alone, and the runner
# holds GRANT for as long as other chapters may be working.
REQUEST, GRANT = "request.lock", "grant.lock"
PRESENTING = "CASEBOOK_PRESENTING"  # an environment variable, set by the build


def alone() -> None:
    """Wait until the other chapters have paused. They stay paused to the end of this cell.

    The timing and memory tools call this themselves. Call it before you use a clock of your own.
    """
    if os.environ.get(PRESENTING):
        raise RuntimeError("a present cell cannot measure; move this to a cell without that tag")
    folder = os.environ.get(RUN_FOLDER)
    if folder and os.path.isdir(folder):
        with FileLock(Path(folder, REQUEST)), FileLock(Path(folder, GRANT)):
            pass
