"""Run an experiment in a process of its own, so that a crash cannot take the notebook with it."""

import inspect
import json
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from helpers.errors import InputError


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


def script_calling(
    function: Callable[..., Any], arguments: Sequence[Any], using: Iterable[Callable[..., Any]] = ()
) -> str:
    """A script that makes such a call, and writes the result to the file that it is given."""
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
