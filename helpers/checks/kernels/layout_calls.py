"""Call a kernel with one tensor at a time in another layout."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from torch import Tensor

from helpers.checks.kernels.case import Case
from helpers.checks.kernels.expectation import Expectation
from helpers.checks.kernels.memory_layouts import other_layouts
from helpers.checks.kernels.one_call import Result, said
from helpers.checks.kernels.subject import Subject
from helpers.numerics.comparison import compare


def try_layouts(subject: Subject, kinds: Collection[str]) -> None:
    """A kernel may insist that its tensors lie alike, so refused ones are also tried at once."""
    for kind in kinds if subject.steady else ():
        together: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name in subject.movable():
            if kind == "broadcast" and name in {
                *subject.expected.overwritten,
                *subject.plain.overwritten,
            }:
                continue  # nothing can write to a tensor that overlaps itself
            for words, twin in other_layouts(subject.case.tensors[name], kind):
                if not _runs(subject, f"{name} {words}", {name: twin}, kind):
                    together[words][name] = twin
        for words, twins in together.items():
            if len(twins) > 1:
                _runs(subject, f"each refused tensor {words}, all at once", twins, kind)


def _runs(subject: Subject, experiment: str, twins: dict[str, Tensor], kind: str) -> bool:
    case = subject.case.changed(twins)
    try:
        result = subject.call(experiment, case)
        control = _control(subject, experiment, case, result) if kind == "broadcast" else None
    except Exception as error:
        subject.skip(experiment, f"refused with {said(error)}")
        return False
    subject.log.layouts += 1
    subject.log.looked_for.add("layout")
    if control or kind != "broadcast":
        _judge(subject, experiment, case, result, *control or (subject.expected, subject.plain))
    return True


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


def _control(
    subject: Subject, experiment: str, case: Case, result: Result
) -> tuple[Expectation, Result] | None:
    """Broadcasting changes the values, so they need their own plain call. None if it is equal."""
    dense = case.changed({name: case.tensors[name].contiguous() for name in subject.movable()})
    plain = subject.call(f"the values of {experiment}, contiguous", dense)
    if plain.parts.keys() == result.parts.keys() and compare(result.parts, plain.parts).equal:
        return None
    return Expectation(subject.reference, dense, subject.dtype), plain
