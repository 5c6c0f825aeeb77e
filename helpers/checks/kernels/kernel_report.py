"""What `check_kernel` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from helpers.checks.kernels.case import Case
from helpers.numerics.comparison import Comparison
from helpers.numerics.report import CheckReport, Printable
from helpers.runtime.text import some_of

# Each finding's meaning, and what to try next.
FINDINGS = {
    "inaccurate": (
        "an output is further from the reference than rounding explains",
        "check the formula, each mask and the accumulator's dtype; if the kernel is meant to round "
        "more than its inputs do, as with TF32, pass dtype=",
    ),
    "dtype": (
        "an output has another dtype than the reference's",
        "allocate the output in that dtype; if the reference only upcasts to be accurate, cast its "
        "result back, since it is run in float64 anyway",
    ),
    "gradient": (
        "a gradient is wrong or missing",
        "check that the backward pass uses all of the incoming gradient, and that nothing "
        "overwrites what it saved",
    ),
    "layout": (
        "the same values, laid out otherwise in memory, give another result",
        "pass every stride to the kernel, or call .contiguous(), in the backward pass too; "
        "remember that empty_like keeps a transposed tensor's strides",
    ),
    "uninitialised": (
        "the result depends on memory that was allocated and never written",
        "allocate accumulators with zeros, check that the grid and masks cover every element, and "
        "give each masked load an `other`",
    ),
    "reads-out-of-bounds": (
        "the result depends on memory outside the tensors",
        "give each load a mask, with an `other` that the sum or the maximum ignores",
    ),
    "writes-out-of-bounds": (
        "it writes outside the tensors",
        "give each store a mask, and use the output's own strides",
    ),
    "overwrites-input": (
        "it changes an input that the reference leaves alone",
        "write to a new tensor; if it is meant, use ctx.mark_dirty, and let the reference do so",
    ),
    "overwrites-gradient": (
        "it changes the incoming gradient, which another operation may share",
        "write the result to a new tensor",
    ),
    "overwrites-saved": (
        "it changes an earlier output, or what the backward pass needs",
        "write to a new tensor, and keep no buffer from one call to the next",
    ),
    "first-call": (
        "the first call differs from later ones",
        "give the autotuner restore_value or reset_to_zero, and look for a buffer that is kept "
        "between calls",
    ),
    "stale-state": (
        "after calls on one case, it is wrong on other values of the same shapes",
        "look for a cache that is keyed on a shape or an address",
    ),
    "nondeterministic": (
        "repeats of one call differ by more than rounding",
        "look for programs that write one address, a missing barrier, and state that is kept "
        "between calls",
    ),
    "race": (
        "the result depends on the order of a launch's programs, which a GPU does not keep",
        "use tl.atomic_add, or give each program a buffer of its own and add those up",
    ),
    "graph-replay": (
        "a replay from a CUDA graph gives another result",
        "launch on the current stream, and keep no value of a tensor on the host",
    ),
    "error": (
        "it raises an error on arguments that the reference takes",
        "call it on this finding's `arguments` for the traceback; refuse them with an assert",
    ),
    "crash": (
        "it kills the process or its CUDA context, or hangs",
        "run this finding's `arguments` in a process of their own, under compute-sanitizer",
    ),
    "rounding": (
        "repeats of one call differ, by no more than rounding",
        "nothing, unless you need equal bits; then replace atomic additions",
    ),
}


@dataclass(frozen=True, repr=False)
class KernelFinding(Printable):
    """One finding of `check_kernel`, on the smallest case that shows it.

    Attributes:
        name: One of the names in `FINDINGS`.
        experiment: What was done, in words.
        seen: What went wrong.
        difference: The wrong part against the reference's, if there is one to compare.
        cases: The number of every case that shows it.
        also: The other experiments that show it.
    """

    name: str
    experiment: str
    seen: str
    _case: Case
    difference: Comparison | None = None
    cases: tuple[int, ...] = ()
    also: tuple[str, ...] = ()

    @property
    def case(self) -> int:
        """The case's place among those that were given, from 0."""
        return self._case.number

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The case's arguments, in the layout that failed."""
        inputs, trained = self._case.inputs.items(), self._case.trained
        return self._case.arguments({n: x.detach().requires_grad_(n in trained) for n, x in inputs})

    @property
    def advice(self) -> str:
        """What to try next."""
        return FINDINGS[self.name][1]

    def __str__(self) -> str:
        others = [number for number in self.cases if number != self.case]
        lines = [
            f"{self.name}: {FINDINGS[self.name][0]}",
            f"smallest failing {self._case}" + f"; also {some_of(others)}" * bool(others),
            f"experiment: {self.experiment}",
            f"seen: {self.seen}",
            *([f"also with: {some_of(self.also, 3)}"] if self.also else []),
            f"try next: {self.advice}",
        ]
        return "\n  ".join(lines)


@dataclass(frozen=True, repr=False)
class KernelReport(CheckReport):
    """The result of `check_kernel`: a `CheckReport` whose `evidence` has a `KernelFinding` a name.

    Attributes:
        tolerances: For each output and gradient, the largest relative error that any case allowed.
    """

    evidence: Mapping[str, KernelFinding]
    tolerances: Mapping[str, float] = field(default_factory=dict)
    names = tuple(FINDINGS)
