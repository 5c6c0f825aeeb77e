"""Call a kernel with one tensor at a time in another layout."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from torch import Tensor

from helpers.checks.kernels.case import Case
from helpers.checks.kernels.expectation import Expectation
from helpers.checks.kernels.kernel_refusals import OF_A_LAYOUT
from helpers.checks.kernels.memory_layouts import other_layouts
from helpers.checks.kernels.one_call import Result
from helpers.checks.kernels.rehearsal import Step
from helpers.checks.kernels.subject import Crashed, Subject
from helpers.numerics.comparison import compare


def try_layouts(subject: Subject, kinds: Collection[str]) -> None:
    """A kernel may insist that its tensors lie alike, so refused ones are also tried at once."""
    if not (kinds and subject.steady):
        return
    movable = set(subject.movable())
    for name, values in subject.case.tensors.items():
        if values.numel() and name not in movable:
            why = "it is no plain tensor, or shares memory that is written"
            subject.skip(f"other layouts of {name}", why, ["layout"])
    for kind in kinds:
        together: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name in subject.movable():
            if kind == "broadcast" and name in {
                *subject.expected.overwritten,
                *subject.plain.overwritten,
            }:
                continue  # nothing can write to a tensor that overlaps itself
            for words, twin in other_layouts(subject.case.tensors[name], kind):
                if _is_refused(subject, f"{name} {words}", {name: twin}, kind):
                    together[words][name] = twin
        for words, twins in together.items():
            if len(twins) > 1:
                _is_refused(subject, f"each refused tensor {words}, all at once", twins, kind)


def _is_refused(subject: Subject, experiment: str, twins: dict[str, Tensor], kind: str) -> bool:
    """Try one layout, and return whether the kernel refused it."""
    case, rehearsal = subject.case.changed(twins), subject.log.rehearsal
    step = Step(case.number, experiment)
    if rehearsal and step not in rehearsal.survived and step not in rehearsal.crashes:
        why = "another layout could crash this process, which isolate=False accepts"
        subject.skip("layout", f"{rehearsal.problem}, and {why}")
        return False
    try:
        result = subject.call(experiment, case)
    except Crashed:
        return False
    except Exception as error:
        return subject.raised(error, experiment, "layout", case, OF_A_LAYOUT)
    subject.log.layouts += 1
    subject.log.looked_for.add("layout")
    if kind != "broadcast":
        _judge(subject, experiment, case, result, subject.expected, subject.plain)
    else:
        with suppress(Crashed):
            _judge_broadcast(subject, experiment, case, result)
    return False


def _judge(
    subject: Subject,
    experiment: str,
    case: Case,
    result: Result,
    expected: Expectation,
    plain: Result,
) -> None:
    if not (misses := list(expected.misses(result, plain))):
        return
    with suppress(Exception):
        if not any(expected.misses(subject.call(experiment, case), plain)):
            subject.blame("first-call", f"{experiment}, which a repeat got right", misses, case)
            return
    subject.blame("layout", experiment, misses, case)


def _judge_broadcast(subject: Subject, experiment: str, case: Case, result: Result) -> None:
    """Broadcasting changes the values, so they need their own plain call."""
    dense = case.changed({name: case.tensors[name].contiguous() for name in subject.movable()})
    control = f"the values of {experiment}, contiguous"
    try:
        plain = subject.call(control, dense)
    except Exception as error:
        subject.raised(error, control, "layout", dense)
        return
    if plain.parts.keys() == result.parts.keys() and compare(result.parts, plain.parts).equal:
        return
    try:
        expected = Expectation(subject.reference, dense, subject.dtype)
    except ValueError:
        subject.skip(experiment, "the reference refuses these values", ["layout"])
        return
    _judge(subject, experiment, case, result, expected, plain)
