"""`casebook bisect`. Progress goes to standard error, and the answer to standard output."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from difflib import unified_diff
from typing import Any

from packaging.version import Version

from helpers.checks.releases.bisecting import (
    NO_IMPORT,
    Bisection,
    Change,
    Probe,
    Trial,
    bisect_releases,
)
from helpers.runtime.errors import InputError
from helpers.runtime.text import counted, one_line

FORMAT = 1
WIDTH = 200  # of a line that the command printed
MAX_LINES = 10


def bisect(options: Namespace) -> int:
    """Run the search, and return the exit status: 1 if skipped releases leave a range."""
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
        print(describe(trial), file=sys.stderr, flush=True)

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


def describe(trial: Trial) -> str:
    """Return one line on what happened under a release."""
    if trial.result is None:
        return f"skipped: {_truncated(trial.reason)}"
    text = trial.result.ending
    if trial.reason:
        text += f" ({_truncated(trial.reason)})"
    if trial.result.output is not None:
        lines = trial.result.output.splitlines()
        printed = f"{len(lines)} lines" if len(lines) > 1 else _truncated("".join(lines))
        text += f", printed {printed or 'nothing'}"
    if trial.hidden:
        text += f"; with {', '.join(trial.hidden)} hidden"
    return text


def as_text(found: Bisection) -> str:
    lines = [line for change in found.changes for line in _change_lines(found.package, change)]
    ran = sum(trial.result is not None for trial in found.trials.values())
    skipped = len(found.trials) - ran
    coverage = f"Compared {ran} of {len(found.releases)} releases"
    coverage += f", and skipped {skipped}." if skipped else "."
    if len(found.trials) < len(found.releases):
        coverage += " The rest may hide other changes."
    return "\n".join([*lines, coverage, *(f"Note: {note}" for note in _notes(found))])


def as_json(found: Bisection) -> dict[str, Any]:
    """Return the JSON that the manual documents."""
    return {
        "format": FORMAT,
        "package": found.package,
        "changes": [
            {
                "before": change.before.version,
                "after": change.after.version,
                "skipped": [trial.version for trial in change.skipped],
            }
            for change in found.changes
        ],
        "releases": found.releases,
        "trials": {
            version: {
                "ending": trial.result.ending if trial.result else "skipped",
                "output": trial.result.output if trial.result else None,
                "reason": trial.reason,
                "brought": trial.brought,
                "hidden": trial.hidden,
            }
            for version, trial in found.trials.items()
        },
        "notes": list(_notes(found)),
    }


def _change_lines(package: str, change: Change) -> Iterator[str]:
    before, after = change.before, change.after
    if change.skipped:
        choices = ", ".join(trial.version for trial in change.skipped)
        yield f"The result changes at one of {package} {choices} or {after.version}."
    else:
        yield f"The result changes at {package} {after.version}."
    trials = [before, *change.skipped, after]
    width = max(len(trial.version) for trial in trials)
    yield from (f"  {trial.version:<{width}}  {describe(trial)}" for trial in trials)
    old, new = (_output(trial).splitlines() for trial in (before, after))
    if max(len(old), len(new)) > 1:
        differing = [line for line in list(unified_diff(old, new, n=0))[2:] if line[0] != "@"]
        yield from (f"    {_truncated(line)}" for line in differing[:MAX_LINES])
        if len(differing) > MAX_LINES:
            yield f"    and {counted(len(differing) - MAX_LINES, 'more line')}"


def _notes(found: Bisection) -> Iterator[str]:
    """Yield whatever should make a reader doubt the answer."""
    good, bad = found.good, found.bad
    sides = [trial for change in found.changes for trial in (change.before, change.after)]
    nearest = max(sides, key=lambda trial: found.releases.index(trial.version))
    if nearest.result != bad.result:
        yield (
            f"{bad.version} gives yet another result, so there is a further change between it and "
            f"{nearest.version}. --all finds each."
        )
    elif nearest.exception != bad.exception:
        yield (
            f"{nearest.version} fails with {nearest.exception or 'no exception'} and {bad.version} "
            f"with {bad.exception or 'no exception'}, which may be two bugs. "
            "--match can tell them apart."
        )
    for change in found.changes:
        yield from _confounders(change)
        low, high = Version(change.before.version), Version(change.after.version)
        if yanked := [str(version) for version in found.yanked if low < version < high]:
            yield (
                f"the change may already be in {', '.join(yanked)}, yanked from the index and so "
                "not tried. Give a yanked release as an end to try it."
            )
    if bad.result and bad.result.ending == NO_IMPORT:
        yield f"{bad.version} does not import, so failing as it does was taken as a result."
    if not good.imported:
        yield f"the command was never seen to import {found.package}. Check that it uses it."
    if found.stale_because:
        yield f"{found.stale_because}, so its last list was used."


def _confounders(change: Change) -> Iterator[str]:
    """Yield what else differs between the two sides of a change, apart from the release."""
    before, after = change.before, change.after
    moved = [
        f"{name} ({before.brought.get(name, 'yours')} to {after.brought.get(name, 'yours')})"
        for name in sorted(before.brought.keys() | after.brought.keys())
        if before.brought.get(name) != after.brought.get(name)
    ]
    if moved:
        yield f"at {after.version} the cause may be a dependency: {', '.join(moved)}."
    if before.hidden != after.hidden:
        names = ", ".join(sorted({*before.hidden} ^ {*after.hidden}))
        yield f"only one side of {after.version} had {names} hidden. --without hides it in all."
    if all(trial.version in _output(trial) for trial in (before, after)):
        yield "the output holds the release's own number. --match can leave that out."


def _output(trial: Trial) -> str:
    return (trial.result and trial.result.output) or ""


def _truncated(text: str) -> str:
    return one_line(text[:WIDTH]) + ("..." if len(text) > WIDTH else "")
