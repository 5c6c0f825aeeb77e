"""An IPython extension, in the kernel of a run. After each cell it writes out the variables."""

import json
import os
import re
from pathlib import Path
from typing import Any

from helpers import usage
from helpers.publish.record_data import NotData, encode

SHOWN, VARIABLES = "shown.json", "variables.json"
LIMIT_IF_SHOWN, LIMIT = 4_000_000, 100_000  # bytes, for a variable that a present cell names or not
SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH", re.IGNORECASE)
SHORTEST_SECRET = 12
HUB_TOKEN = re.compile(r"hf_[A-Za-z]{30}")


def load_ipython_extension(shell: Any) -> None:
    folder = Path(os.environ[usage.RUN_FOLDER])
    shown = set(json.loads((folder / SHOWN).read_bytes()))

    def write(_: Any) -> None:
        names = [n for n in shell.user_ns if n[:1] != "_" and n not in shell.user_ns_hidden]
        found = {name: _entry(shell.user_ns[name], name in shown) for name in names}
        (folder / VARIABLES).write_text(json.dumps(found), encoding="utf-8")

    shell.events.register("pre_run_cell", lambda _: usage.noted.clear())
    shell.events.register("post_run_cell", write)


def _entry(value: Any, shown: bool) -> dict[str, Any]:
    """The value, or why it is left out."""
    try:
        stored = encode(value, LIMIT_IF_SHOWN if shown else LIMIT, _is_secret)
    except NotData as reason:
        return {"left out": str(reason)}
    except Exception as error:  # such as a tensor on a GPU that has crashed
        return {"left out": f"reading it gave a {type(error).__name__}"}
    return {"value": stored}


def _is_secret(text: str) -> bool:
    """A record is committed, so it must not take in what the notebook never showed."""
    if len(text) < SHORTEST_SECRET:
        return False
    secrets = [value for name, value in os.environ.items() if SECRET_NAME.search(name)]
    known = any(len(secret) >= SHORTEST_SECRET and secret in text for secret in secrets)
    return known or bool(HUB_TOKEN.search(text))
