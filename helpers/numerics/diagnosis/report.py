"""What `diagnose` returns, and the builder that its experiments fill in."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from helpers.numerics.comparison import Comparison, compare
from helpers.numerics.diagnosis.batched_function import Batch, BatchedFunction, CallFailed
from helpers.numerics.report import CheckReport, Finding, ReportBuilder, Skip
from helpers.runtime.text import counted

KINDS = {
    "crash": (
        "run raises on a batch that is no larger than one which it serves",
        "repeat that call for its traceback; look for a squeeze, an empty slice or a block's edge; "
        "to refuse such a batch on purpose, raise ValueError",
    ),
    "non-finite": (
        "an output holds NaN or infinity",
        "first_nonfinite names the module; look for a row whose keys are all masked, "
        "a division by zero, or an overflow of float16",
    ),
    "nondeterministic": (
        "the same call, after the same preceding call, is not bitwise identical",
        "call model.eval(), then try torch.use_deterministic_algorithms(True); "
        "look for sampling, atomic adds and torch.empty",
    ),
    "stale-state": (
        "the result depends on an earlier call",
        "build the model afresh for each call; if that fixes it, reset one cache, "
        "buffer or captured graph at a time",
    ),
    "leak": (
        "a neighbour's values change a request's output",
        "cut the batch down with shrink, then look at the mask or state that "
        "the first mixing module really receives",
    ),
    "nan-spread": (
        "a neighbour's NaN reaches a request's output",
        "look for a mask that multiplies by zero, since 0 * NaN is NaN; "
        "select with where, and fill padding with zeros",
    ),
    "future-leak": (
        "later tokens change earlier outputs",
        "check the causal mask's offset and any convolution's padding; "
        "if the model is meant to look ahead, pass causal=False",
    ),
    "rounding": (
        "the batch changes an output, by no more than the dtype explains",
        "nothing, unless you need bitwise identical results; then keep every shape, "
        "or the kernel that is chosen for it, fixed",
    ),
    "layout": (
        "the batch's size, order or lengths change an output by more than the dtype explains",
        "check position ids, the padding mask and any statistic taken over padding; "
        "first_divergence with inputs_b and select names the module",
    ),
    "inaccurate": (
        "the output is further from the oracle than the dtype explains",
        "run first_divergence against a model that you trust, and repeat in float32: "
        "lost precision then vanishes, and a wrong formula stays",
    ),
}
CHAPTER_FOR = {
    "non-finite": "mamba2-padding",
    "nondeterministic": "mamba2-padding",
    "stale-state": "cuda-graph-decode",
    "leak": "packed-documents",
    "nan-spread": "mamba2-padding",
    "future-leak": "eagle3-attention",
    "rounding": "mamba2-padding",
    "layout": "packed-documents",
    "inaccurate": "rope-bf16",
}


@dataclass(frozen=True, repr=False)
class DiagnosisFinding(Finding):
    """One finding of `diagnose`, with its evidence.

    Attributes:
        name: The kind of bug, such as "leak".
        experiment: What was done, in words.
        request: The first request whose output showed it.
        token: The first token of that output that showed it.
        difference: That output against what it should have been. None if its shape changed,
            if there was no output, or if it is `non-finite`.
    """

    experiment: str
    request: int = 0
    token: int = 0
    difference: Comparison | None = None
    kinds = KINDS

    @property
    def chapter(self) -> str:
        """The case in the book that covers this kind of bug. A `crash` has none."""
        return CHAPTER_FOR.get(self.name, "")

    def __str__(self) -> str:
        text = super().__str__()
        return f"{text}\n  chapter: {self.chapter}" if self.chapter else text

    def _details(self) -> Iterator[str]:
        yield f"experiment: {self.experiment}"
        if self.name == "crash":
            return
        yield f"first seen: request {self.request}, token {self.token}"
        if self.difference is not None:
            yield "there: " + str(self.difference).replace("\n", "; ")
        elif self.name == "non-finite":
            yield "there: NaN or infinity"
        else:
            yield "there: no output of the same shape"


@dataclass(frozen=True, repr=False)
class Diagnosis(CheckReport):
    """The result of `diagnose`, whose `evidence` has a `DiagnosisFinding` for each name."""

    evidence: Mapping[str, DiagnosisFinding]
    names = tuple(KINDS)


class DiagnosisBuilder(ReportBuilder[DiagnosisFinding]):
    """Collects the results of the experiments on one function.

    Attributes:
        failed_calls: The calls that ended an experiment or a trial, among which a crash may be.
        loosest: The largest relative error that any experiment would have taken for rounding.
    """

    def __init__(self, fn: BatchedFunction) -> None:
        super().__init__()
        self.fn, self.notes = fn, fn.notes
        self.failed_calls: list[CallFailed] = []
        self.loosest = 0.0
        self._partly_skipped: dict[str, str] = {}

    @property
    def is_clean(self) -> bool:
        """Whether nothing but `rounding` has been found so far."""
        return self.evidence.keys() <= {"rounding"}

    @contextmanager
    def experiment(self, *names: str) -> Iterator[None]:
        """Enclose an experiment that looks for these findings. A `Skip` ends it."""
        with super().experiment(*names):
            try:
                yield
            except CallFailed as failure:
                self.failed_calls.append(failure)
                raise

    @contextmanager
    def trial(self, description: str, *names: str) -> Iterator[None]:
        """Enclose one of several trials for these findings. After a `Skip`, the others run."""
        try:
            yield
        except Skip as reason:
            self.skip_trial(description, names, reason)

    def skip_trial(self, description: str, names: Iterable[str], reason: Skip) -> None:
        """Record that these findings were looked for only in part."""
        why = f'in part, as "{description}" did not run: {reason}'
        for name in names:
            self._partly_skipped.setdefault(name, why)
        if isinstance(reason, CallFailed):
            self.failed_calls.append(reason)

    def inconclusive(self, name: str, reason: str) -> None:
        """Record that an experiment ran, but could not have shown this finding."""
        self.reasons.setdefault(name, reason)

    def finish(self) -> Diagnosis:
        """Return the report."""
        if self.failed_calls:
            why = f"in part, as one call was not served: {self.failed_calls[0]}"
            self._partly_skipped.setdefault("crash", why)
        covered = self._coverage()
        self.reasons = self._partly_skipped | self.reasons
        return self.build(Diagnosis, covered=covered)

    def _coverage(self) -> str:
        names = []
        for name in KINDS:
            if name in self.evidence:
                names.append(name)
            elif name in self.completed and name not in self.reasons:
                names.append(f"{name} (in part)" if name in self._partly_skipped else name)
        values = counted(sum(output.numel() for output in self.fn.baseline), "value")
        requests = counted(len(self.fn.requests), "request")
        text = f"{', '.join(names) or 'nothing'}; in {values} of {requests}"
        if self.loosest:
            text += f"; an error under {self.loosest:.2g} may pass as rounding"
        return text


def first_change(
    name: str, experiment: str, actual: Batch, expected: Batch, among: Iterable[int] | None = None
) -> DiagnosisFinding | None:
    """Return a finding at the first output, `among` those indices, that is not as expected."""
    for index in range(len(expected)) if among is None else among:
        if actual[index].shape != expected[index].shape:
            return DiagnosisFinding(name, experiment, index)
        difference = compare(actual[index], expected[index])
        if difference.first_mismatch is not None:
            token = difference.first_mismatch[0]
            return DiagnosisFinding(name, experiment, index, token, difference)
    return None
