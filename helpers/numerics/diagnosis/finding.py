"""What one experiment found."""

from collections.abc import Iterable
from dataclasses import dataclass

from helpers.further_reading import CHAPTER_FOR
from helpers.numerics.comparison import Comparison, compare
from helpers.numerics.diagnosis.batched_function import Batch
from helpers.numerics.report import Printable

MEANINGS = {
    "crash": "run raises on a batch that is no larger than one which it serves",
    "non-finite": "an output holds NaN or infinity",
    "nondeterministic": "the same call, after the same preceding call, gives other bits",
    "stale-state": "the result depends on an earlier call",
    "leak": "a neighbour's values change a request's output",
    "nan-spread": "a neighbour's NaN reaches a request's output",
    "future-leak": "later tokens change earlier outputs",
    "rounding": "the batch changes an output, by no more than the dtype explains",
    "layout": "the batch's size, order or lengths change an output by more than the dtype explains",
    "inaccurate": "the output is further from the oracle than the dtype explains",
}

TRY_NEXT = {
    "crash": (
        "repeat that call for its traceback; look for a squeeze, an empty slice or a block's edge; "
        "to refuse such a batch on purpose, raise ValueError"
    ),
    "non-finite": (
        "first_nonfinite names the module; look for a row whose keys are all masked, "
        "a division by zero, or an overflow of float16"
    ),
    "nondeterministic": (
        "call model.eval(), then try torch.use_deterministic_algorithms(True); "
        "look for sampling, atomic adds and torch.empty"
    ),
    "stale-state": (
        "build the model afresh for each call; if that cures it, reset one cache, "
        "buffer or captured graph at a time"
    ),
    "leak": (
        "cut the batch down with shrink, then look at the mask or state that "
        "the first mixing module really receives"
    ),
    "nan-spread": (
        "look for a mask that multiplies by zero, since 0 * NaN is NaN; "
        "select with where, and fill padding with zeros"
    ),
    "future-leak": (
        "check the causal mask's offset and any convolution's padding; "
        "if the model is meant to look ahead, pass causal=False"
    ),
    "rounding": (
        "nothing, unless you need equal bits; then keep every shape, "
        "or the kernel that is chosen for it, fixed"
    ),
    "layout": (
        "check position ids, the padding mask and any statistic taken over padding; "
        "first_divergence with inputs_b and select names the module"
    ),
    "inaccurate": (
        "run first_divergence against a model that you trust, and repeat in float32: "
        "lost precision then vanishes, and a wrong formula stays"
    ),
}
ADVICE = {name: (TRY_NEXT[name], CHAPTER_FOR.get(name, "")) for name in MEANINGS}


@dataclass(frozen=True, repr=False)
class DiagnosisFinding(Printable):
    """One finding of `diagnose`, with its evidence.

    Attributes:
        name: One of the names in `MEANINGS`.
        experiment: What was done, in words.
        request: The first request whose output showed it.
        token: The first token of that output that showed it.
        difference: That output against what it should have been. None if its shape changed,
            if there was no output, or if it is `non-finite`.
    """

    name: str
    experiment: str
    request: int
    token: int
    difference: Comparison | None

    @property
    def advice(self) -> str:
        """What to try next."""
        return ADVICE[self.name][0]

    @property
    def chapter(self) -> str:
        """The case in the book that covers this kind of bug. A `crash` has none."""
        return ADVICE[self.name][1]

    def __str__(self) -> str:
        heading = f"{self.name}: {MEANINGS[self.name]}\n  experiment: {self.experiment}\n"
        if self.name == "crash":
            return f"{heading}  try next: {self.advice}"
        absent = "NaN or infinity" if self.name == "non-finite" else "no output of the same shape"
        numbers = str(absent if self.difference is None else self.difference).replace("\n", "; ")
        return (
            f"{heading}"
            f"  first seen: request {self.request}, token {self.token}\n"
            f"  there: {numbers}\n"
            f"  try next: {self.advice}\n"
            f"  chapter: {self.chapter}"
        )


def first_change(
    name: str, experiment: str, actual: Batch, expected: Batch, among: Iterable[int] | None = None
) -> DiagnosisFinding | None:
    """A finding at the first of the watched outputs that is not exactly as expected."""
    for index in range(len(expected)) if among is None else among:
        if actual[index].shape != expected[index].shape:
            return DiagnosisFinding(name, experiment, index, 0, None)
        difference = compare(actual[index], expected[index])
        if difference.first_mismatch is not None:
            return DiagnosisFinding(
                name, experiment, index, difference.first_mismatch[0], difference
            )
    return None
