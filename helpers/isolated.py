"""Run an experiment in a process of its own, so that a crash cannot take the notebook with it."""

import inspect
import json
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterable
from typing import Any


def in_subprocess(
    function: Callable[..., Any], *arguments: Any, using: Iterable[Callable[..., Any]] = ()
) -> Any:
    """Call `function` in a new Python, which gets its source and that of the functions in `using`.

    It gets no other globals, so it must do its own imports. Arguments and result travel as JSON.
    """
    sources = [textwrap.dedent(inspect.getsource(one)) for one in (*using, function)]
    call = f"{function.__name__}(*json.load(sys.stdin))"
    script = "\n".join(["import json, sys", *sources, f"print('\\n' + json.dumps({call}))"])
    done = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(arguments), capture_output=True, text=True
    )
    if done.returncode:
        last = "\n".join(done.stderr.splitlines()[-12:])
        raise RuntimeError(f"{function.__name__} ended with status {done.returncode}:\n{last}")
    return json.loads(done.stdout.splitlines()[-1])
