"""The experiments that leave a case's layout alone: repeats, accuracy, and poisoned memory."""

import math
from contextlib import suppress

import torch

from helpers.checks.kernels.case import INCOMING
from helpers.checks.kernels.expectation import Expectation, Miss
from helpers.checks.kernels.guards import POISONS, Fill
from helpers.checks.kernels.one_call import GRADIENT, Result, call, said, unwatched
from helpers.checks.kernels.races import watching_stores
from helpers.checks.kernels.subject import UNSAFE, Subject
from helpers.numerics.comparison import compare
from helpers.numerics.report import some_of

AS_GIVEN = "the case as it was given"


def try_as_given(subject: Subject, repeats: int) -> None:
    """The very first call is judged too, so nothing may call the kernel before this."""
    if (first := _first_call(subject)) is None:
        return
    try:
        _repeats(subject, repeats)
        _poisons(subject)
        _destinations(subject)
        _first_against_later(subject, first)
        _accuracy(subject)
        _other_values(subject)
    except Exception as error:
        subject.plain = subject.plain if subject.plain.parts else first
        subject.add("error", "a call after the first, which had worked", said(error))


def _first_call(subject: Subject) -> Result | None:
    """It runs in poisoned memory, since a buffer that the kernel keeps is allocated only now."""
    try:
        first = subject.call("the first call", fill=POISONS[0])
    except Exception as error:
        if (retried := _contiguous_instead(subject)) is None:
            subject.log.errors.append(error)
            subject.add("error", AS_GIVEN, said(error))
            return None
        subject.skip(f"the layout of case {subject.case.number}", f"refused with {said(error)}")
        first = retried
    if set(first.outputs) != set(subject.expected.outputs):
        ours, theirs = (some_of(one.outputs) or "no tensor" for one in (first, subject.expected))
        raise ValueError(
            f"on {subject.case}, the kernel returns {ours} and the reference {theirs}; "
            "wrap one of them, so that both return the same parts"
        )
    # In the dtype of the kernel's own output, a gradient reaches it without being copied.
    pulls = {name: subject.case.incoming.get(INCOMING + name) for name in first.tracked}
    fitted = {
        INCOMING + name: x.to(first.parts[name]) for name, x in pulls.items() if x is not None
    }
    subject.case = subject.case.changed(fitted)
    return first


def _contiguous_instead(subject: Subject) -> Result | None:
    if dense := subject.contiguous():
        with suppress(Exception):
            result, subject.case = subject.call("contiguous inputs", dense, POISONS[0]), dense
            return result
    return None


def _repeats(subject: Subject, repeats: int) -> None:
    experiment = f"{repeats} calls after the first"
    with watching_stores() as stores:
        second = subject.plain = subject.call(experiment)
    if stores.locks:
        subject.skip("race", "its programs take turns, with a lock")
    elif stores.launches:
        subject.log.looked_for.add("race")
    for race in stores.races:
        subject.add("race", "every store was watched, under Triton's interpreter", race)
    for _ in range(repeats - 1):
        result = subject.call(experiment)
        if not (moved := _moved_bits(subject, result, second)):
            continue
        if misses := _disagreements(subject, result):
            subject.blame("nondeterministic", experiment, misses)
            subject.plain = min(second, result, key=lambda r: len([*subject.expected.misses(r)]))
            return
        subject.add("rounding", experiment, moved)


def _moved_bits(subject: Subject, result: Result, other: Result) -> str | None:
    for part in subject.expected.truth:
        ours, theirs = result.parts.get(part), other.parts.get(part)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            if ours is not theirs:
                return f"{part} comes and goes"
        elif not (difference := compare(ours, theirs)).equal:
            return f"{part} moves by {difference.rel_l2:.2g}"
    return None


def _disagreements(subject: Subject, result: Result) -> list[Miss]:
    """Where this result or the plain one is wrong, and they are not wrong alike."""
    return subject.moves(result) or list(subject.expected.misses(subject.plain, result))


def _poisons(subject: Subject) -> None:
    for poison in POISONS if subject.steady else ():
        both = f"new tensors and guard bands filled with {poison.around:g}"
        misses = subject.moves(subject.call(both, fill=poison))
        for name, fill, what in [
            ("uninitialised", Fill(unwritten=poison.unwritten), "new tensors"),
            ("reads-out-of-bounds", Fill(around=poison.around), "guard bands"),
        ]:
            if misses and name not in subject.found:
                experiment = f"{what} filled with {poison.around:g}, in place of zeros"
                subject.blame(name, experiment, subject.moves(subject.call(experiment, fill=fill)))
        if not subject.found & {"uninitialised", "reads-out-of-bounds"}:
            subject.blame("nondeterministic", f"one call with {both}, and none with either", misses)
        subject.log.looked_for.add("reads-out-of-bounds")
        if subject.plain.allocations:
            subject.log.looked_for.add("uninitialised")
    if subject.steady and not subject.found & UNSAFE:  # so that the guards can hide nothing
        experiment = "a call with no guards on what it allocates"
        misses = _disagreements(subject, subject.call(experiment, watch=unwatched))
        subject.blame("nondeterministic", experiment, misses)


def _destinations(subject: Subject) -> None:
    """An argument that the reference overwrites without reading is unwritten memory too."""
    for name in subject.expected.overwritten & set(subject.movable()) if subject.steady else ():
        values = subject.case.tensors[name]
        if name in subject.case.inputs and values.is_floating_point() and values.itemsize > 1:
            case = subject.case.changed({name: torch.full_like(values, math.nan)})
            experiment = f"{name} filled with nan, which the reference does not read"
            with suppress(Exception):
                if not subject.moves(call(subject.reference, case, watch=unwatched)):
                    misses = subject.moves(subject.call(experiment, case))
                    subject.blame("uninitialised", experiment, misses, case)


def _first_against_later(subject: Subject, first: Result) -> None:
    if subject.found & {"uninitialised", "reads-out-of-bounds", "nondeterministic"}:
        return  # its memory was poisoned, or any two calls differ
    subject.log.looked_for.add("first-call")
    subject.blame("first-call", "the first call, against the second", subject.moves(first))
    if "first-call" not in subject.found:
        later = subject.expected.misses(subject.plain, first)
        subject.blame("first-call", "the second call, where the first was right", later)


def _accuracy(subject: Subject) -> None:
    misses = list(subject.expected.misses(subject.plain))
    if misses and subject.steady and (dense := subject.contiguous()):
        with suppress(Exception):
            twin = subject.call("contiguous inputs", dense)
            left = list(subject.expected.misses(twin))
            cured = [miss for miss in misses if miss.part not in {one.part for one in left}]
            subject.blame("layout", f"{AS_GIVEN}, where contiguous inputs are right", cured)
            subject.case, subject.plain, misses = dense, twin, left
    misses = [miss for miss in misses if miss.part not in subject.parts.get("uninitialised", ())]
    backward = [miss for miss in misses if miss.part.startswith(GRADIENT)]
    subject.blame("inaccurate", AS_GIVEN, (miss for miss in misses if miss not in backward))
    subject.blame("gradient", "an uneven incoming gradient", backward)


def _other_values(subject: Subject) -> None:
    """Either change may break a rule that the inputs must obey, so a finding needs both to fail."""
    if not subject.steady or subject.found & {"inaccurate", "gradient"}:
        return
    experiment = "the inputs' rows rotated, and then their values scaled"
    for other in (subject.case.rolled(), subject.case.scaled()):
        try:
            expected = Expectation(subject.reference, other, subject.dtype)
            misses = list(expected.misses(subject.call(experiment, other)))
            lasts = bool(misses) and any(expected.misses(subject.call(experiment, other)))
        except Exception as error:
            subject.skip("stale-state", f"other values are refused; {said(error)}")
            return
        subject.log.looked_for.add("stale-state")
        if not lasts:
            subject.blame("nondeterministic", "other values, which a repeat got right", misses)
            return
    subject.blame("stale-state", experiment, misses)
