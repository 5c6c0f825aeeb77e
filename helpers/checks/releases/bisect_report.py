"""A bisection in words and as JSON, with whatever should make a reader doubt it."""

from collections.abc import Iterator
from difflib import unified_diff
from typing import Any

from packaging.version import Version

from helpers.checks.releases.bisecting import Bisection, Change
from helpers.checks.releases.probing import NO_IMPORT, Trial
from helpers.runtime.text import one_line

FORMAT = 1
WIDTH = 200  # of a line that the command printed
MOST_LINES = 10


def described(trial: Trial) -> str:
    """One line on what happened under a release."""
    if trial.result is None:
        return f"skipped: {_cut(trial.reason)}"
    words = trial.result.ending + (f" ({_cut(trial.reason)})" if trial.reason else "")
    if trial.result.output is not None:
        lines = trial.result.output.splitlines()
        printed = f"{len(lines)} lines" if len(lines) > 1 else _cut("".join(lines)) or "nothing"
        words += f", printed {printed}"
    return words + (f"; with {', '.join(trial.hidden)} hidden" if trial.hidden else "")


def as_text(found: Bisection) -> str:
    lines = [line for change in found.changes for line in _change_lines(found.package, change)]
    ran = sum(trial.result is not None for trial in found.trials.values())
    skipped = len(found.trials) - ran
    lines.append(
        f"Compared {ran} of {len(found.releases)} releases"
        + (f", and skipped {skipped}." if skipped else ".")
        + (" The rest may hide other changes." if len(found.trials) < len(found.releases) else "")
    )
    return "\n".join([*lines, *(f"Note: {note}" for note in _notes(found))])


def as_json(found: Bisection) -> dict[str, Any]:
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
    yield from (f"  {trial.version:<{width}}  {described(trial)}" for trial in trials)
    old, new = (_output(trial).splitlines() for trial in (before, after))
    if max(len(old), len(new)) > 1:
        differing = [line for line in list(unified_diff(old, new, n=0))[2:] if line[0] != "@"]
        yield from (f"    {_cut(line)}" for line in differing[:MOST_LINES])
        if len(differing) > MOST_LINES:
            yield f"    and {len(differing) - MOST_LINES} more lines"


def _notes(found: Bisection) -> Iterator[str]:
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
        yield from _doubts(change)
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


def _doubts(change: Change) -> Iterator[str]:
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


def _cut(text: str) -> str:
    return one_line(text[:WIDTH]) + ("..." if len(text) > WIDTH else "")
