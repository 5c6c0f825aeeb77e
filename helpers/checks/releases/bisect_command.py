"""`casebook bisect`. Progress goes to standard error, and the answer to standard output."""

import json
import sys
from argparse import Namespace

from helpers.checks.releases.bisect_report import as_json, as_text, described
from helpers.checks.releases.bisecting import bisect_releases
from helpers.checks.releases.probing import Probe, Trial
from helpers.runtime.errors import InputError


def bisect(options: Namespace) -> int:
    if not options.to_run:
        raise InputError("give the command after `--`, as in `-- python check.py`")
    probe = Probe(
        options.package,
        options.to_run,
        output=options.output,
        match=options.match,
        timeout=options.timeout,
        without=options.without,
    )
    line_is_open = False

    def starting(version: str, left: int) -> None:
        nonlocal line_is_open
        line_is_open = True
        print(f"[{left} in doubt] {version}: ", end="", file=sys.stderr, flush=True)

    def finished(trial: Trial) -> None:
        nonlocal line_is_open
        line_is_open = False
        print(described(trial), file=sys.stderr, flush=True)

    try:
        found = bisect_releases(
            probe,
            options.good,
            options.bad,
            every=options.all,
            pre=options.pre,
            repeat=options.repeat,
            starting=starting,
            finished=finished,
        )
    finally:
        if line_is_open:
            print("stopped", file=sys.stderr)
    print(json.dumps(as_json(found), indent=1) if options.json else as_text(found))
    return int(any(change.skipped for change in found.changes))
