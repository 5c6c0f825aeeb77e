"""Find the release at which a command's result changes.

A `Probe` runs the command under one release, and `bisect_releases` picks the releases to probe.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from packaging.version import Version

from helpers.checks.releases import pip_client
from helpers.checks.releases.installing import Release, install, parse_package, parse_version
from helpers.checks.releases.launching import COMMAND_WRITES_TO, NOT_STARTED, Launch, launch
from helpers.checks.releases.pip_client import (
    SOURCES,
    Listing,
    NotInstallable,
    subset,
    user_settings,
)
from helpers.checks.releases.storage import (
    cache_folder,
    check_output_for_disk_full,
    read_json,
    reporting_disk_full,
    short_hash,
    write_json,
)
from helpers.runtime.errors import InputError

CANNOT_TELL = 125  # as for `git bisect run`
NO_IMPORT = "does not import"
EXCEPTION = re.compile(r"^(?:E +)?([\w.]*(?:Error|Exception))\b.*", re.MULTILINE)
Results = Mapping[int, Hashable | None]  # by a release's index; None if it was skipped


@dataclass(frozen=True)
class Result:
    """What is compared between releases."""

    ending: str  # such as "exit 1" or "timed out"
    output: str | None = None


@dataclass(frozen=True)
class Trial:
    version: str
    result: Result | None  # None if the release was skipped
    reason: str = ""  # why it was skipped, or the error with which the command failed
    stdout: str = ""
    imported: bool = False
    brought: dict[str, str] = field(default_factory=dict)
    hidden: tuple[str, ...] = ()
    reachable: bool = False  # whether anything that the command ran could have used the release

    @property
    def exception(self) -> str | None:
        found = EXCEPTION.match(self.reason)
        return found[1] if found else None

    def skipped(self, reason: str) -> "Trial":
        return replace(self, result=None, reason=reason)


@dataclass(frozen=True)
class Probe:
    """A command, and what counts as its result: how it ends, and its output where asked."""

    package: str
    command: Sequence[str]
    output: bool = False
    match: re.Pattern[str] | None = None
    timeout: float | None = None
    without: Sequence[str] = ()

    @property
    def reads_output(self) -> bool:
        return self.output or self.match is not None

    def under(self, version: str) -> Trial:
        """Install a release, and run the command under it."""
        try:
            release = install(self.package, version, strict=True)
        except NotInstallable as error:
            return Trial(version, None, str(error).removeprefix(f"{self.package} {version} "))
        run = launch(release, self.command, without=self.without, timeout=self.timeout)
        stdout, stderr = (
            _without_cache_paths(t, release) for t in (run.ended.stdout, run.ended.stderr)
        )
        if self.reads_output:  # a command that succeeds may print the error that it caught
            check_output_for_disk_full("the command", stdout + stderr, COMMAND_WRITES_TO)
        if run.fatal:
            result, reason = Result(NO_IMPORT), _without_cache_paths(run.fatal["error"], release)
        else:
            result = Result(str(run.ended), self._compared(stdout, stderr))
            reason = _last_error(run, stdout, stderr)
        trial = Trial(
            version,
            result,
            reason,
            stdout,
            run.imported,
            release.brought,
            run.hidden,
            run.reachable,
        )
        if run.ended.status == CANNOT_TELL:
            return trial.skipped(f"the command exited with {CANNOT_TELL}")
        if run.ended.status == NOT_STARTED and not run.imported:
            return trial.skipped(reason or str(run.ended))
        return trial

    def confirm(self, trial: Trial, times: int = 1) -> None:
        """Stop if the same release now gives another result."""
        for _ in range(times):
            again = self.under(trial.version)
            if (before := trial.result) and again.result != before:
                same_end = again.result and again.result.ending == before.ending
                what = "output" if same_end else "result"
                advice = "; choose its steady part with --match" if same_end else ""
                raise InputError(
                    f"the command's {what} differs between two runs under {self.package} "
                    f"{trial.version}, so a change would say nothing of the release{advice}"
                )

    def _compared(self, stdout: str, stderr: str) -> str | None:
        """Return the part of the output that belongs to the result, or None if none does."""
        if self.match is None:
            return stdout if self.output else None
        found = [one for text in (stdout, stderr) for one in self.match.finditer(text)]
        return "\n".join(" ".join(one.groups("")) if one.groups() else one[0] for one in found)


def _without_cache_paths(text: str, release: Release) -> str:
    """Replace each path into the cache, which differs by release and is no change of result."""
    for folder in release.folders:
        text = text.replace(str(folder), "<release>")
    return text


def _last_error(run: Launch, stdout: str, stderr: str) -> str:
    if run.ended.status == 0:
        return ""
    for text in (stderr, stdout):  # pytest prints its errors on standard output
        if found := list(EXCEPTION.finditer(text)):
            return text[found[-1].start(1) : found[-1].end()]
    return stderr.strip().rpartition("\n")[2]


@dataclass(frozen=True)
class Change:
    before: Trial  # the older of the two, whichever end was called good
    after: Trial
    skipped: list[Trial]  # every release between them; the change may be in any of these


@dataclass(frozen=True)
class Bisection:
    package: str
    releases: list[str]  # all that were candidates, from the good end to the bad
    trials: dict[str, Trial]  # in the order in which they were run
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
    name = parse_package(probe.package).name
    first, last = parse_version(good), parse_version(bad)
    if first != last:
        listed = published_releases(name, first, last)
        first, last = listed.ends
    if first == last:
        raise InputError(f"{good} and {bad} are the same release; give two that differ")
    candidates = _candidates(listed.versions, first, last, pre)

    def attempt(index: int, left: int) -> Trial:
        starting(candidates[index], left)
        trial = probe.under(candidates[index])
        probe.confirm(trial, repeat - 1 if trial.result else 0)
        return trial

    trials: dict[int, Trial] = {}
    for end in (0, len(candidates) - 1):
        trials[end] = attempt(end, len(candidates) - 1)
        finished(trials[end])
        _check_end(name, trials[end], is_good=end == 0)
    ends = list(trials.values())
    _check_ends_differ(probe, name, *ends)
    # Output that holds a time would blame any release. So the good end is run again, unless the
    # next release shows that a result can recur. A command that imports nothing is as doubtful.
    doubtful = repeat == 1 and (probe.reads_output or not ends[0].imported)

    results = {index: trial.result for index, trial in trials.items()}
    while (index := next_index(results, every)) is not None:
        left = sum(b - a for a, b in changed_intervals(results, every))
        trials[index] = _skip_if_incomplete(attempt(index, left), *ends)
        results[index] = trials[index].result
        finished(trials[index])
        if doubtful and results[index]:
            doubtful = False
            if results[index] not in (end.result for end in ends):
                probe.confirm(ends[0])
    if doubtful:
        probe.confirm(ends[0])

    changes = []
    for a, b in changed_intervals(results, every):
        inside = [trials[index] for index in range(a, b + 1)]
        before, *skipped, after = inside if first < last else inside[::-1]
        changes.append(Change(before, after, skipped))
        if not ends[0].imported:  # then only repetition ties the result to the release
            probe.confirm(before)
            probe.confirm(after)
    by_version = {trial.version: trial for trial in trials.values()}
    oldest_first = changes if first < last else changes[::-1]
    return Bisection(
        name, candidates, by_version, oldest_first, listed.yanked, listed.stale_because
    )


def _candidates(listed: list[Version], first: Version, last: Version, pre: bool) -> list[str]:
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
    """Raise, with the likely reason, unless there is a change to look for between the ends."""
    assert good.result and bad.result
    if good.imported != bad.imported:
        blind = bad if good.imported else good
        raise InputError(f"the command never imported {name} {blind.version} ({_summary(blind)})")
    if good.result != bad.result and (good.reachable or bad.reachable):
        return
    if not good.imported:
        raise InputError(
            f"the command never imported {name} ({_summary(good)}); it must start a Python that "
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
        f"{name} {good.version} and {bad.version} give the same result ({_summary(good)}){advice}"
    )


def _summary(trial: Trial) -> str:
    ending = trial.result.ending if trial.result else ""
    return ": ".join(filter(None, [ending, trial.reason[:200]]))


def _skip_if_incomplete(trial: Trial, good: Trial, bad: Trial) -> Trial:
    """Skip a release on which the command did not get as far as it did at the ends."""
    if trial.result is None:
        return trial
    if trial.result.ending == NO_IMPORT:
        is_the_bug = trial.result == bad.result and trial.exception == bad.exception
        return trial if is_the_bug else trial.skipped(_summary(trial))
    if good.imported and not trial.imported:
        return trial.skipped(f"the command never imported it ({_summary(trial)})")
    return trial


def changed_intervals(results: Results, every: bool) -> list[tuple[int, int]]:
    """Return the first pair of neighbouring known results that differ, or `every` such pair."""
    known = sorted(index for index, result in results.items() if result is not None)
    pairs = [(a, b) for a, b in pairwise(known) if results[a] != results[b]]
    return pairs if every else pairs[:1]


def next_index(results: Results, every: bool) -> int | None:
    """Return the release to try next, or None once nothing inside a change is left to try.

    It is the middle of the longest untried stretch. Broken releases come in runs, so that is
    a better choice than the one beside a skipped release.
    """
    for low, high in changed_intervals(results, every):
        tried = sorted(index for index in results if low <= index <= high)
        a, b = max(pairwise(tried), key=lambda gap: gap[1] - gap[0])
        if b - a > 1:
            return (a + b) // 2
    return None


@dataclass(frozen=True)
class Published:
    ends: tuple[Version, Version]  # as the index spells them
    versions: list[Version]  # oldest first
    yanked: list[Version]
    stale_because: str = ""  # why the list of an earlier search was used, if it was


def published_releases(name: str, first: Version, last: Version) -> Published:
    """Return pip's list if it is complete and has both ends, or else the last such list.

    A list that may lack releases is never searched, since the search would blame the wrong one.
    """
    settings = user_settings()
    sources = short_hash(subset(settings, SOURCES))
    now = pip_client.list_releases(name, settings)
    ends = _ends(now, first, last)
    if ends and not now.outages:
        _save_listing(name, now, sources)
        return Published(ends, now.versions, now.yanked)

    if now.outages:
        problem = f"pip could not read {', '.join(now.outages)}"
    elif not now.versions:
        problem = f"pip lists no release of {name}"
    else:
        absent = last if _listed_as(first, now) else first
        older = [version for version in now.versions if version < absent]
        newer = [version for version in now.versions if version > absent]
        nearest = ", ".join(map(str, older[-2:] + newer[:2]))
        problem = f"pip finds no release {absent} of {name}; the nearest are {nearest}"

    earlier, its_sources = _saved_listing(name)
    # A list from other sources serves a user who has gone offline. It cannot stand in for one
    # source among several, as it may never have covered that one.
    covers = its_sources == sources or not (now.outages and now.versions)
    if covers and (ends := _ends(earlier, first, last)):
        versions = sorted({*earlier.versions, *now.versions})
        return Published(ends, versions, earlier.yanked, problem)
    if now.outages:
        problem += (
            f", so its list of {name} may lack releases. Retry, or take that source out of pip's "
            "settings"
        )
    raise InputError(problem)


def _ends(listing: Listing, first: Version, last: Version) -> tuple[Version, Version] | None:
    a, b = _listed_as(first, listing), _listed_as(last, listing)
    return (a, b) if a and b else None


def _listed_as(end: Version, listing: Listing) -> Version | None:
    """Return 4.48.0 for 4.48, and 2.5.0+cpu for 2.5.0 where the index has only local versions."""
    known = [*listing.versions, *listing.yanked]
    if end in known:
        return known[known.index(end)]
    return max((version for version in known if Version(version.public) == end), default=None)


def _save_listing(name: str, listing: Listing, sources: str) -> None:
    versions, yanked = list(map(str, listing.versions)), list(map(str, listing.yanked))
    kept = {"sources": sources, "versions": versions, "yanked": yanked}
    with reporting_disk_full(cache_folder()):
        write_json(cache_folder() / "lists" / f"{name}.json", kept)


def _saved_listing(name: str) -> tuple[Listing, str | None]:
    kept = read_json(cache_folder() / "lists" / f"{name}.json")
    try:
        versions, yanked = list(map(Version, kept["versions"])), list(map(Version, kept["yanked"]))
        return Listing(versions, yanked, []), kept["sources"]
    except (KeyError, TypeError, ValueError):
        return Listing([], [], []), None
