"""Run the user's command under one release, and say what its result is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from helpers.checks.releases import disk_space
from helpers.checks.releases.asking_pip import NotInstallable
from helpers.checks.releases.installing import Release, install
from helpers.checks.releases.launching import NOT_STARTED, PLACES, Launch, launch
from helpers.runtime.errors import InputError

CANNOT_TELL = 125  # as for `git bisect run`
NO_IMPORT = "does not import"
EXCEPTION = re.compile(r"^(?:E +)?([\w.]*(?:Error|Exception))\b.*", re.MULTILINE)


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
        try:
            release = install(self.package, version, strict=True)
        except NotInstallable as error:
            return Trial(version, None, str(error).removeprefix(f"{self.package} {version} "))
        run = launch(release, self.command, without=self.without, timeout=self.timeout)
        stdout, stderr = (_placeless(t, release) for t in (run.ended.stdout, run.ended.stderr))
        if self.reads_output:  # a command that succeeds may print the error that it caught
            disk_space.check_output("the command", stdout + stderr, PLACES)
        if run.fatal:
            result, reason = Result(NO_IMPORT), _placeless(run.fatal["error"], release)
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
                cure = "; choose its steady part with --match" if same_end else ""
                raise InputError(
                    f"the command's {what} differs between two runs under {self.package} "
                    f"{trial.version}, so a change would say nothing of the release{cure}"
                )

    def _compared(self, stdout: str, stderr: str) -> str | None:
        if self.match is None:
            return stdout if self.output else None
        found = [one for text in (stdout, stderr) for one in self.match.finditer(text)]
        return "\n".join(" ".join(one.groups("")) if one.groups() else one[0] for one in found)


def _placeless(text: str, release: Release) -> str:
    """A path into the cache differs for each release, and that is no change of result."""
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
