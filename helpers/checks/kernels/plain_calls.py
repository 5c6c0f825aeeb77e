"""The experiments that leave a case's layout alone: repeats, accuracy, and poisoned memory."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from helpers.checks.kernels.autotuners import TuningCaches
from helpers.checks.kernels.case import INCOMING, Case
from helpers.checks.kernels.expectation import Expectation, Miss
from helpers.checks.kernels.guards import POISONS, Fill
from helpers.checks.kernels.kernel_refusals import OF_A_LAYOUT, root_cause
from helpers.checks.kernels.one_call import GRADIENT, Result, call, said, unwatched
from helpers.checks.kernels.races import StillWaiting, Stores, programs_reversed, watching_stores
from helpers.checks.kernels.subject import UNSAFE, Crashed, Subject
from helpers.numerics.comparison import compare
from helpers.numerics.tensors import is_inexact
from helpers.runtime.interpreter import InterpretedBfloat16Error
from helpers.runtime.text import some_of

AS_GIVEN = "the case as it was given"


def try_as_given(subject: Subject, repeats: int, tuning: TuningCaches) -> None:
    """The very first call is judged too, so nothing may call the kernel before this."""
    if (first := _first_call(subject, tuning)) is None:
        return
    experiments: list[Callable[[Subject], None]] = [
        partial(_repeats, repeats=repeats),
        _poisons,
        _destinations,
        partial(_first_against_later, first=first),
        _accuracy,
        _other_values,
    ]
    try:
        for experiment in experiments:
            with suppress(Crashed):
                experiment(subject)
            if not subject.plain.parts:
                break
    except Exception as error:
        subject.unreliable = True
        subject.add("error", "a call after the first, which had worked", said(error))
    if not subject.plain.parts:
        subject.plain, subject.unreliable = first, True


def _first_call(subject: Subject, tuning: TuningCaches) -> Result | None:
    """It runs in poisoned memory, since a buffer that the kernel keeps is allocated only now."""
    first: Result | None
    try:
        with tuning.cold():
            first = subject.call("the first call", fill=POISONS[0])
    except Crashed:
        first = _contiguous_instead(subject, tuning)
    except Exception as error:
        if isinstance(cause := root_cause(error), InterpretedBfloat16Error):
            raise InterpretedBfloat16Error(f"on {subject.case}: {cause}") from error
        given = subject.case
        if (first := _contiguous_instead(subject, tuning)) is None:
            subject.log.errors.append(error)
            subject.add("error", AS_GIVEN, said(error))
        else:
            subject.raised(
                error, f"the layout of case {given.number}", "layout", given, OF_A_LAYOUT
            )
    if first is None:
        return None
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


def _contiguous_instead(subject: Subject, tuning: TuningCaches) -> Result | None:
    if dense := subject.contiguous():
        with suppress(Exception, Crashed), tuning.cold():
            result, subject.case = subject.call("contiguous inputs", dense, POISONS[0]), dense
            return result
    return None


def _repeats(subject: Subject, repeats: int) -> None:
    experiment = f"{repeats} calls after the first"
    with watching_stores() as stores:
        second = subject.plain = subject.call(experiment)
    for _ in range(repeats - 1):
        result = subject.call(experiment)
        if not (moved := _moved_bits(subject, result, second)):
            continue
        if misses := _disagreements(subject, result):
            subject.blame("nondeterministic", experiment, misses)
            subject.plain = min(second, result, key=lambda r: len([*subject.expected.misses(r)]))
            break
        subject.add("rounding", experiment, moved)
    _races(subject, stores)


def _races(subject: Subject, stores: Stores) -> None:
    experiment, misses = "its programs run last to first, under Triton's interpreter", []
    if stores.locks:
        subject.skip("race", "its programs take turns, with a lock")
    elif stores.most_programs > 1 and subject.steady:
        try:
            with programs_reversed(stores.reads):
                misses = _disagreements(subject, subject.call(experiment))
        except Exception as error:
            if isinstance(root_cause(error), StillWaiting):
                subject.skip("race", "its programs wait for one another")
                return
            misses = [Miss("", said(error), None)]
    if stores.launches:
        subject.log.looked_for.add("race")
    for race in stores.races:
        subject.add("race", "every store was watched, under Triton's interpreter", race)
    if "race" not in subject.found:
        subject.blame("race", experiment, misses)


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
            ("uninitialised", Fill(masked=poison.masked), "masked loads that have no `other`"),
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
            if _reference_agrees(subject, case):
                try:
                    misses = subject.moves(subject.call(experiment, case))
                except Exception as error:
                    subject.raised(error, experiment, "uninitialised", case)
                else:
                    subject.blame("uninitialised", experiment, misses, case)


def _reference_agrees(subject: Subject, case: Case) -> bool:
    try:
        return not subject.moves(call(subject.reference, case, watch=unwatched))
    except Exception:  # it reads the argument, and refuses NaN
        return False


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
        with suppress(Exception, Crashed):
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
    if not any(is_inexact(values.dtype) for values in subject.case.inputs.values()):
        subject.skip("stale-state", "only floating-point inputs can safely be given other values")
        return
    for other in (subject.case.rolled(), subject.case.scaled()):
        try:
            expected = Expectation(subject.reference, other, subject.dtype)
        except ValueError as error:
            subject.skip("stale-state", f"other values are refused; {said(error)}")
            return
        try:
            misses = list(expected.misses(subject.call(experiment, other)))
            lasts = bool(misses) and any(expected.misses(subject.call(experiment, other)))
        except Exception as error:
            if subject.raised(error, experiment, "stale-state", other):
                subject.skip("stale-state", f"refused with {said(error)}")
            return
        subject.log.looked_for.add("stale-state")
        if not lasts:
            subject.blame("nondeterministic", "other values, which a repeat got right", misses)
            return
    subject.blame("stale-state", experiment, misses)
