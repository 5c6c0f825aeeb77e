"""Find the release at which a command's result changes."""

from collections.abc import Callable
from dataclasses import dataclass

from packaging.version import Version

from helpers.checks.releases import halving
from helpers.checks.releases.installing import package_named, version_named
from helpers.checks.releases.probing import NO_IMPORT, Probe, Trial
from helpers.checks.releases.published import published
from helpers.runtime.errors import InputError


@dataclass(frozen=True)
class Change:
    before: Trial  # the older of the two, whichever end was called good
    after: Trial
    skipped: list[Trial]  # every release between them; the change may be in any of these


@dataclass(frozen=True)
class Bisection:
    package: str
    releases: list[str]  # all that were candidates, from the good end to the bad
    trials: dict[str, Trial]  # in the order in which they were made
    changes: list[Change]  # oldest first
    yanked: list[Version]  # which were left out, unless one is an end
    stale_because: str  # why the list of an earlier search was used, if it was

    @property
    def good(self) -> Trial:
        return self.trials[self.releases[0]]

    @property
    def bad(self) -> Trial:
        return self.trials[self.releases[-1]]


def bisect_releases(
    probe: Probe,
    good: str,
    bad: str,
    *,
    every: bool = False,
    pre: bool = False,
    repeat: int = 1,
    starting: Callable[[str, int], None] = lambda version, left: None,
    finished: Callable[[Trial], None] = lambda trial: None,
) -> Bisection:
    """Find where the result stops being that of `good`, or `every` change on the way to `bad`.

    Either end may be the newer. `starting` is told each release and how many are still in doubt.
    """
    name = package_named(probe.package).name
    first, last = version_named(good), version_named(bad)
    if first != last:
        listed = published(name, first, last)
        first, last = listed.ends
    if first == last:
        raise InputError(f"{good} and {bad} are the same release; give two that differ")
    row = _row(listed.versions, first, last, pre)

    def attempt(place: int, left: int) -> Trial:
        starting(row[place], left)
        trial = probe.under(row[place])
        probe.confirm(trial, repeat - 1 if trial.result else 0)
        return trial

    trials: dict[int, Trial] = {}
    for end in (0, len(row) - 1):
        trials[end] = attempt(end, len(row) - 1)
        finished(trials[end])
        _check_end(name, trials[end], is_good=end == 0)
    ends = list(trials.values())
    _check_ends_differ(probe, name, *ends)
    # Output that holds a time would blame any release. So the good end is run again, unless the
    # next release shows that a result can recur. A command that imports nothing is as doubtful.
    doubtful = repeat == 1 and (probe.reads_output or not ends[0].imported)

    results = {place: trial.result for place, trial in trials.items()}
    while (place := halving.next_place(results, every)) is not None:
        left = sum(b - a for a, b in halving.changes(results, every))
        trials[place] = _judged(attempt(place, left), *ends)
        results[place] = trials[place].result
        finished(trials[place])
        if doubtful and results[place]:
            doubtful = False
            if results[place] not in (end.result for end in ends):
                probe.confirm(ends[0])
    if doubtful:
        probe.confirm(ends[0])

    changes = []
    for a, b in halving.changes(results, every):
        inside = [trials[place] for place in range(a, b + 1)]
        before, *skipped, after = inside if first < last else inside[::-1]
        changes.append(Change(before, after, skipped))
        if not ends[0].imported:  # then only repetition ties the result to the release
            probe.confirm(before)
            probe.confirm(after)
    made = {trial.version: trial for trial in trials.values()}
    oldest_first = changes if first < last else changes[::-1]
    return Bisection(name, row, made, oldest_first, listed.yanked, listed.stale_because)


def _row(listed: list[Version], first: Version, last: Version, pre: bool) -> list[str]:
    """Return the releases to search, from the first end to the last."""
    low, high = sorted((first, last))
    between = [v for v in listed if low < v < high and (pre or not v.is_prerelease)]
    return [str(version) for version in sorted([low, *between, high], reverse=first > last)]


def _check_end(name: str, end: Trial, is_good: bool) -> None:
    number = end.version
    if end.result is None:
        raise InputError(f"no result for {name} {number}, an end of the search: {end.reason}")
    if is_good and end.result.ending == NO_IMPORT:
        raise InputError(
            f"{name} {number} does not import here ({end.reason}); choose another GOOD, "
            "or give this one as BAD if that is the bug"
        )


def _check_ends_differ(probe: Probe, name: str, good: Trial, bad: Trial) -> None:
    assert good.result and bad.result
    if good.imported != bad.imported:
        blind = bad if good.imported else good
        raise InputError(f"the command never imported {name} {blind.version} ({_how(blind)})")
    if good.result != bad.result and (good.reachable or bad.reachable):
        return
    if not good.imported:
        raise InputError(
            f"the command never imported {name} ({_how(good)}); it must start a Python that "
            "heeds PYTHONPATH, so not with -I, -E or -S, nor through tox or a container"
        )
    if probe.match and not good.result.output:
        advice = "; --match found nothing in either's output"
    elif not probe.output and good.stdout != bad.stdout:
        advice = "; their output differs, which --output or --match would compare"
    elif good.reason != bad.reason:
        advice = f"; under {bad.version} the error is {bad.reason!r}, and --match can tell by that"
    else:
        advice = ", so there is no change to look for"
    raise InputError(
        f"{name} {good.version} and {bad.version} give the same result ({_how(good)}){advice}"
    )


def _how(trial: Trial) -> str:
    ending = trial.result.ending if trial.result else ""
    return ": ".join(filter(None, [ending, trial.reason[:200]]))


def _judged(trial: Trial, good: Trial, bad: Trial) -> Trial:
    """Skip a release on which the command did not get as far as it did at the ends."""
    if trial.result is None:
        return trial
    if trial.result.ending == NO_IMPORT:
        is_the_bug = trial.result == bad.result and trial.exception == bad.exception
        return trial if is_the_bug else trial.skipped(_how(trial))
    if good.imported and not trial.imported:
        return trial.skipped(f"the command never imported it ({_how(trial)})")
    return trial
