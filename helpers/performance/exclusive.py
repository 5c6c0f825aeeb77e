"""Have the machine to oneself, when `casebook run --jobs` runs other chapters beside this one."""

import os
import time
from pathlib import Path

from helpers.runtime.usage import RUN_FOLDER

SHARED, WANTED, GRANTED = "shared", "wanted", "granted"  # files in the run's folder
PRESENTING = "CASEBOOK_PRESENTING"  # an environment variable, set by the build


def alone() -> None:
    """Wait until the other chapters have paused. They stay paused to the end of this cell.

    The timing and memory tools call this themselves. Call it before you use a clock of your own.
    """
    if os.environ.get(PRESENTING):
        raise RuntimeError("a present cell cannot measure; move this to a cell without that tag")
    folder = os.environ.get(RUN_FOLDER)
    if folder and Path(folder, SHARED).exists() and not Path(folder, GRANTED).exists():
        Path(folder, WANTED).touch()
        while Path(folder, SHARED).exists() and not Path(folder, GRANTED).exists():
            time.sleep(0.01)
