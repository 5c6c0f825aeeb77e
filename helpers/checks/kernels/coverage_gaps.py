"""Log what one case lets the experiments compare, and what it hides from them."""

from torch import Tensor

from helpers.checks.kernels.one_call import GRADIENT
from helpers.checks.kernels.subject import Subject
from helpers.numerics.nested import leaves, tensors_in

# The findings that show only as a wrong value, and those that need a copy of each input.
BY_VALUE = (
    "layout",
    "uninitialised",
    "reads-out-of-bounds",
    "first-call",
    "stale-state",
    "nondeterministic",
    "graph-replay",
)
BY_COPY = ("layout", "reads-out-of-bounds", "writes-out-of-bounds", "overwrites-input")


def note_coverage(subject: Subject) -> None:
    expected, case, log = subject.expected, subject.case, subject.log
    log.hidden |= not subject.steady or "crash" in subject.found
    judged = expected.judged(subject.plain)
    for part, limit in judged.items():
        log.tolerances[part] = max(limit, log.tolerances.get(part, 0.0))
    for part, right in expected.truth.items():
        if part in subject.plain.parts and part not in judged and right.numel():
            why = "the reference gives NaN, or rounding explains almost any value"
            own = "gradient" if part.startswith(GRADIENT) else "inaccurate"
            subject.skip(
                f"{part} in case {case.number}", why, [own] if judged else [own, *BY_VALUE]
            )
    if expected.holds_weights or subject.plain.holds_weights:
        why = "pass them as arguments to check them"
        subject.skip("the gradients of its own weights", why, ["gradient"])
    if case.trained and not case.incoming:
        why = "no output of the reference has a gradient"
        subject.skip(
            f"the gradients in case {case.number}", why, ["gradient", "overwrites-gradient"]
        )
    if not expected.in_own_dtypes:
        subject.skip("dtype", "the reference runs only in float64")
    if not expected.in_float64:
        log.notes.append("the reference does not run in float64, so no tolerance was measured")
    for name, value in case.given.items():
        reached = {id(values) for _, values in tensors_in(value)}
        if any(isinstance(x, Tensor) and id(x) not in reached for _, _, x in leaves(value)):
            why = "only those in tuples, lists, mappings and dataclasses are copied and compared"
            subject.skip(f"the tensors inside {name}", why, BY_COPY)
