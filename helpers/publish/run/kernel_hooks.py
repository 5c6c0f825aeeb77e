"""An IPython extension, in the kernel of a run. After each cell it writes out the variables."""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from helpers.publish.records.record_data import NotData, TooLarge, encode
from helpers.publish.records.staleness.file_watch import RUN_EVENT
from helpers.publish.run.credentials import credentials_in
from helpers.runtime import usage

SHOWN, VARIABLES = "shown.json", "variables.json"
LIMIT_IF_SHOWN, LIMIT = 4_000_000, 100_000  # bytes, for a variable that a present cell names or not


def load_ipython_extension(shell: Any) -> None:
    folder = Path(os.environ[usage.RUN_FOLDER])
    shown = set(json.loads((folder / SHOWN).read_bytes()))
    run_notebook = shell.safe_execfile_ipy

    def write(_: Any) -> None:
        names = [n for n in shell.user_ns if n[:1] != "_" and n not in shell.user_ns_hidden]
        found = {name: _entry(shell.user_ns[name], name in shown) for name in names}
        credentials = sorted(credentials_in(os.environ))  # a cell may have set some
        text = json.dumps({"variables": found, "credentials": credentials})
        (folder / VARIABLES).write_text(text, encoding="utf-8")

    def run_noted_notebook(path: str, *arguments: Any, **options: Any) -> Any:
        sys.audit(RUN_EVENT, os.path.expanduser(path))
        return run_notebook(path, *arguments, **options)

    shell.safe_execfile_ipy = run_noted_notebook  # which is what `%run other.ipynb` calls
    shell.events.register("pre_run_cell", lambda _: usage.noted.clear())
    shell.events.register("post_run_cell", write)


def _entry(value: Any, shown: bool) -> dict[str, Any]:
    """Return the value, or why it is left out. Of one that is not shown, return only a digest."""
    try:
        stored = encode(value, LIMIT_IF_SHOWN if shown else LIMIT)
    except TooLarge as reason:
        return {"left out": str(reason)} if shown else {"digest": None}
    except NotData as reason:
        return {"left out": str(reason)}
    except Exception as error:  # such as a tensor on a GPU that has crashed
        return {"left out": f"reading it gave a {type(error).__name__}"}
    if shown:
        return {"value": stored}
    return {"digest": hashlib.sha256(json.dumps(stored).encode()).hexdigest()}
