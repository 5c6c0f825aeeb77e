"""A kernel on one case: how experiments call it, and where they write down what they see."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from helpers.checks.kernels.case import Case
from helpers.checks.kernels.expectation import Expectation, Miss
from helpers.checks.kernels.guards import ZEROS, Fill
from helpers.checks.kernels.kernel_refusals import UNSUPPORTED, is_refusal
from helpers.checks.kernels.kernel_report import KernelFinding
from helpers.checks.kernels.one_call import Function, Result, Watch, call, said
from helpers.checks.kernels.rehearsal import Rehearsal, Step
from helpers.numerics.tensors import dtype_name, is_plain
from helpers.runtime.text import some_of

UNSAFE = {"uninitialised", "reads-out-of-bounds", "writes-out-of-bounds"}


class Crashed(BaseException):
    """This call killed a worker, so it is not made. No experiment may take that for a refusal."""


class GpuLost(BaseException):
    """This process's CUDA context is dead."""


@dataclass
class Log:
    """What the experiments of all the cases have shown so far.

    Attributes:
        crashes: The steps to leave out, and how each killed a worker.
        rehearsal: What the workers saw, if the check was rehearsed.
        announce: Called with each step as it starts, and with None as it ends.
        looked_for: The findings whose experiment has run.
        reasons: Why an experiment did not run.
        incomplete: The findings that such an experiment could have shown.
        hidden: Whether a finding on a case as it was given kept other experiments from running.
        errors: What the kernel raised on a case as it was given.
    """

    crashes: Mapping[Step, str] = field(default_factory=dict)
    rehearsal: Rehearsal | None = None
    announce: Callable[[Step | None], None] = lambda step: None
    findings: list[KernelFinding] = field(default_factory=list)
    looked_for: set[str] = field(default_factory=set)
    reasons: dict[str, str] = field(default_factory=dict)
    incomplete: set[str] = field(default_factory=set)
    errors: list[Exception] = field(default_factory=list)
    tolerances: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    hidden: bool = False
    calls: int = 0
    layouts: int = 0


def synchronize(case: Case) -> None:
    """Wait for the case's GPUs, and raise `GpuLost` if a kernel has crashed on one."""
    try:
        for device in {values.device for values in case.inputs.values() if values.is_cuda}:
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise GpuLost(said(error)) from error


class Subject:
    """An experiment changes one thing, and is blamed only for how that moves the result.

    Attributes:
        case: What the experiments start from.
        plain: A warm call on that case. It has no parts if the kernel raised an error.
        unreliable: Whether a repeat of that call has raised an error or crashed.
        parts: For each of this case's findings, the parts in which it was seen.
    """

    def __init__(
        self, kernel: Function, reference: Function, case: Case, dtype: torch.dtype | None, log: Log
    ) -> None:
        self.kernel, self.reference, self.dtype, self.log = kernel, reference, dtype, log
        self.expected = Expectation(reference, case, dtype)
        self.case, self.plain = self.expected.case, Result()
        self.unreliable = False
        self.parts: dict[str, set[str]] = {}

    @property
    def found(self) -> set[str]:
        """The names of this case's findings."""
        return set(self.parts)

    @property
    def steady(self) -> bool:
        """Whether a change in the result can be laid to an experiment."""
        return bool(self.plain.parts) and not (self.unreliable or "nondeterministic" in self.found)

    @contextmanager
    def step(self, experiment: str, case: Case) -> Iterator[None]:
        """Enclose calls of the kernel, so that a crash is blamed on their experiment."""
        step = Step(case.number, experiment)
        if seen := self.log.crashes.get(step):
            self.blame("crash", experiment, [Miss("", seen, None)], case)
            raise Crashed
        synchronize(case)
        self.log.announce(step)
        try:
            yield
        finally:
            try:
                synchronize(case)
            except GpuLost as lost:
                self.add("crash", experiment, str(lost), case)
                raise
            self.log.announce(None)

    def call(
        self,
        experiment: str,
        case: Case | None = None,
        fill: Fill = ZEROS,
        watch: Watch | None = None,
    ) -> Result:
        """Every call is checked for its outputs' dtypes, and for writes to what is not its own."""
        case = case or self.case
        self.log.calls += 1
        with self.step(experiment, case):
            result = call(self.kernel, case, fill, watch)
        for name, dtype in result.dtypes.items():
            if dtype != (right := self.expected.dtypes.get(name, dtype)):
                seen = f"{name} is {dtype_name(dtype)}, and the reference's is {dtype_name(right)}"
                self.add("dtype", experiment, seen, case)
        for trespass in result.trespasses:
            self.add("writes-out-of-bounds", experiment, trespass, case)
        for name, when in result.overwritten.items():
            if name not in self.expected.overwritten:
                finding = "overwrites-gradient" if name in case.incoming else "overwrites-input"
                self.add(finding, experiment, f"{name} changed in the {when} pass", case)
        return result

    def moves(self, result: Result) -> list[Miss]:
        """The parts that are wrong, and not as they are in the plain call."""
        return list(self.expected.misses(result, self.plain))

    def blame(
        self, name: str, experiment: str, misses: Iterable[Miss], case: Case | None = None
    ) -> None:
        if misses := list(misses):
            others = some_of(miss.part for miss in misses[1:])
            seen = misses[0].text + (f"; also {others}" if others else "")
            finding = KernelFinding(name, experiment, seen, case or self.case, misses[0].difference)
            self.parts.setdefault(name, set()).update(miss.part for miss in misses)
            self.log.findings.append(finding)

    def add(self, name: str, experiment: str, seen: str, case: Case | None = None) -> None:
        """A finding that is no wrong value. It is noted once for a case."""
        if name not in self.found:
            self.blame(name, experiment, [Miss("", seen, None)], case)

    def skip(self, name: str, reason: str, hides: Iterable[str] = ()) -> None:
        """Log an experiment that did not run, and the findings that it `hides`."""
        self.log.reasons.setdefault(name, reason)
        self.log.incomplete.update(hides)

    def raised(
        self,
        error: Exception,
        experiment: str,
        hides: str,
        case: Case | None = None,
        words: str = UNSUPPORTED,
    ) -> bool:
        """Log an error as a skip if it is a refusal, or else as a finding. Return whether it is."""
        if refused := is_refusal(error, words):
            self.skip(experiment, f"refused with {said(error)}", [hides])
        else:
            self.blame("error", experiment, [Miss("", said(error), None)], case)
        return refused

    def movable(self) -> Iterator[str]:
        """The tensors that can lie elsewhere: all but those that share memory which is written."""
        memory = {n: x.untyped_storage() for n, x in self.case.tensors.items() if is_plain(x)}
        for name, own in memory.items():
            sharing = {other for other in memory if memory[other] is own}
            shares_writes = len(sharing) > 1 and sharing & self.expected.overwritten
            if self.case.tensors[name].numel() and not shares_writes:
                yield name

    def contiguous(self) -> Case | None:
        """The case with contiguous tensors. None if it has them."""
        tensors = self.case.tensors
        odd = [name for name in self.movable() if not tensors[name].is_contiguous()]
        return (
            self.case.changed({name: tensors[name].contiguous() for name in odd}) if odd else None
        )
