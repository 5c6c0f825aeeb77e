"""The one result type of every tool, and the builder that fills it in experiment by experiment."""

import dataclasses
import html
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from helpers.runtime.machine import library_versions
from helpers.runtime.text import in_short

F = TypeVar("F")
R = TypeVar("R", bound="CheckReport")


class Skip(Exception):
    """An experiment does not apply, or was refused on purpose. The message says why."""


class Printable:
    """A value whose `str` is also what a prompt or a notebook cell shows."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False)
class Report(Printable):
    """What every tool returns. It is falsy on failure, pickles, and renders in a notebook.

    Each has `ok`, `findings` (what is wrong) and `skipped` (what was not compared).

    Attributes:
        versions: The installed torch, Triton and transformers, when the report was made.
    """

    versions: Mapping[str, str] = field(
        default_factory=library_versions, kw_only=True, compare=False
    )

    if TYPE_CHECKING:  # a subclass may store either as a field

        @property
        def findings(self) -> Collection[Any]: ...

        @property
        def skipped(self) -> Collection[Any]: ...

    @property
    def ok(self) -> bool:
        """Whether something was compared, and nothing is wrong."""
        raise NotImplementedError

    def assert_ok(self) -> None:
        """Raise an AssertionError, whose message is the whole report, unless `ok`."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if not self.ok:
            raise AssertionError(self._with_versions())

    def to_json(self) -> str:
        """Return the report as strict JSON, in which infinity is "inf" and NaN is "nan"."""
        summary = {"ok": self.ok, "findings": self.findings, "skipped": self.skipped}
        whole = summary | {"versions": self.versions, "text": str(self)} | _public_fields(self)
        return json.dumps(jsonable(whole), indent=1, allow_nan=False)

    def __bool__(self) -> bool:
        return self.ok

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(self._with_versions())}</pre>'

    def _version_lines(self) -> list[str]:
        """Return the line that names the versions. A report from an older record has none."""
        named = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return [f"versions: {named}"] if named else []

    def _with_versions(self) -> str:
        text = str(self)
        return "\n".join([text, *(line for line in self._version_lines() if line not in text)])


@dataclass(frozen=True, repr=False)
class Location(Report):
    """Where a search found a bug. A search that finds none returns None.

    So this is the one report that is truthy on failure: `assert not first_divergence(...)` fails.
    """

    @property
    def ok(self) -> bool:
        """False: there is a bug."""
        return False

    def __bool__(self) -> bool:
        return True


@dataclass(frozen=True, repr=False)
class Finding(Printable):
    """One thing that a check found. A subclass adds the evidence, and lists its kinds.

    Attributes:
        name: The kind of bug, which is also the finding's key in the report's `evidence`.
    """

    name: str
    kinds: ClassVar[Mapping[str, tuple[str, str]]] = {}  # name -> its meaning, what to try next

    @property
    def advice(self) -> str:
        """What to try next."""
        return self.kinds[self.name][1]

    def __str__(self) -> str:
        heading = f"{self.name}: {self._meaning()}"
        return "\n  ".join([heading, *self._details(), f"try next: {self.advice}"])

    def _meaning(self) -> str:
        return self.kinds[self.name][0]

    def _details(self) -> Iterable[str]:
        return ()


@dataclass(frozen=True, repr=False)
class CheckReport(Report):
    """The report of a check that is made of named experiments.

    Attributes:
        evidence: What was seen, for each name in `findings`. The root cause comes first.
        reasons: Why each experiment in `skipped` could not run, or could not decide.
        covered: What was looked for, and on what.
        notes: What else the verdict rests on, such as a precision that was inferred.
        incomplete: The findings that were not looked for in full, whether or not `skipped` names
            them. `assert_ok` fails if it is told to `require` one.
    """

    evidence: Mapping[str, Any]
    reasons: Mapping[str, str]
    covered: str = ""
    notes: tuple[str, ...] = ()
    incomplete: frozenset[str] = field(default=frozenset(), kw_only=True)
    names: ClassVar[Collection[str]] = ()

    @property
    def findings(self) -> frozenset[str]:
        """The names of what was found."""
        return frozenset(self.evidence)

    @property
    def skipped(self) -> frozenset[str]:
        """The names of what could not be looked for, in whole or in part."""
        return frozenset(self.reasons)

    @property
    def ok(self) -> bool:
        """Whether nothing was found but `rounding`."""
        return self.findings <= {"rounding"}

    def assert_ok(self, *, require: Collection[str] = ()) -> None:
        """Raise an AssertionError, whose message is the whole report, unless `ok`.

        Args:
            require: Findings that must have been looked for in full. Without this, a test can
                pass because an experiment was skipped.
        """
        __tracebackhide__ = True  # pytest then points at the caller's line
        required = {require} if isinstance(require, str) else set(require)
        if unknown := sorted(required - set(self.names)):
            raise ValueError(f"no finding is called {unknown[0]!r}; choose from {list(self.names)}")
        super().assert_ok()
        if missed := sorted(required & self._not_looked_for()):
            raise AssertionError(f"could not look for {', '.join(missed)}\n{self}")

    def __str__(self) -> str:
        lines = [f"{'ok' if self.ok else 'NOT OK'}: {', '.join(self.evidence) or 'no findings'}"]
        lines += self._evidence_lines()
        for reason in dict.fromkeys(self.reasons.values()):
            names = [name for name in self.reasons if self.reasons[name] == reason]
            lines.append(f"skipped {', '.join(names)}: {reason}")
        lines += [f"note: {note}" for note in self.notes]
        lines += self._version_lines()
        return "\n".join([*lines, f"covered: {self.covered}"] if self.covered else lines)

    def _not_looked_for(self) -> frozenset[str]:
        return self.skipped | self.incomplete

    def _evidence_lines(self) -> Iterable[str]:
        return map(str, self.evidence.values())


class ReportBuilder(Generic[F]):
    """Collects a check's results, so that only what an experiment ran for counts as covered.

    Attributes:
        completed: The findings for which an experiment has run to its end.
    """

    def __init__(self) -> None:
        self.evidence: dict[str, F] = {}
        self.reasons: dict[str, str] = {}
        self.notes: list[str] = []
        self.completed: set[str] = set()

    @contextmanager
    def experiment(self, *names: str) -> Iterator[None]:
        """Enclose an experiment that looks for these findings. A `Skip` ends it."""
        try:
            yield
        except Skip as reason:
            self.skip(names, str(reason))
        else:
            self.completed.update(names)

    def add(self, finding: F | None, name: str | None = None) -> None:
        """Keep the first finding of each name. The default name is the finding's own."""
        if finding is not None:
            self.evidence.setdefault(name or getattr(finding, "name"), finding)  # noqa: B009

    def skip(self, names: Iterable[str], reason: str) -> None:
        """Record that these findings could not be looked for in full."""
        self.reasons.update(dict.fromkeys(names, reason))

    def build(self, kind: type[R], **fields: Any) -> R:
        """Return the report. A finding is not also skipped, and what never ran is incomplete."""
        reasons = {name: why for name, why in self.reasons.items() if name not in self.evidence}
        never_ran = frozenset(kind.names) - self.completed - self.evidence.keys()
        incomplete = never_ran | frozenset(fields.pop("incomplete", ()))
        notes = tuple(dict.fromkeys(self.notes))
        return kind(dict(self.evidence), reasons, notes=notes, incomplete=incomplete, **fields)


@contextmanager
def noting_failure(notes: list[str], what: str) -> Iterator[None]:
    """Enclose an auxiliary run of the user's code, which may raise anything, and note why it did.

    Args:
        what: Completes the sentence "could not ...", as in "measure the noise".
    """
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, Skip) else in_short(error)
        if (note := f"could not {what}: {reason}") not in notes:
            notes.append(note)


def jsonable(value: Any) -> Any:
    """Return a result as the dicts, lists, text and finite numbers that strict JSON can hold."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, BaseException):
        return in_short(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return jsonable(_public_fields(value))
    if hasattr(value, "_asdict"):
        return jsonable(value._asdict())
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return [jsonable(item) for item in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return jsonable(value.tolist()) if hasattr(value, "tolist") else str(value)


def _public_fields(value: Any) -> dict[str, Any]:
    names = [one.name for one in dataclasses.fields(value) if one.name != "versions"]
    return {name: getattr(value, name) for name in names if not name.startswith("_")}
