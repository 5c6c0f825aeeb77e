"""See whether what a function saves for its backward pass stays as it was saved."""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from helpers.checks.kernels.case import Case
from helpers.checks.kernels.guards import ZEROS, Guards
from helpers.checks.kernels.kernel_refusals import OF_A_SECOND_BACKWARD
from helpers.checks.kernels.one_call import (
    GRADIENT,
    Function,
    Passes,
    Result,
    changed,
    copies,
)
from helpers.checks.kernels.subject import Subject
from helpers.numerics.tensors import is_plain, overwrite

SECOND_FORWARD, SECOND_BACKWARD = "a second forward pass", "a second backward pass"


class Kept(NamedTuple):
    """What a forward pass, another on other values, and two backward passes showed.

    Attributes:
        overwritten: Each saved tensor or output that changed, in words. Inputs are left out.
        gradients: Those of each backward pass that the function allowed.
        errors: What the second forward pass and the second backward pass raised.
    """

    overwritten: list[str]
    gradients: list[dict[str, Tensor]]
    errors: dict[str, Exception]


def try_saved_tensors(subject: Subject) -> None:
    if not subject.plain.parts:
        return
    experiment = "a call, and another on other values"
    if any(part.startswith(GRADIENT) for part in subject.plain.parts):
        experiment += "; then two backward passes over the first"
    try:
        with subject.step(experiment, subject.case):
            ours = go_back_twice(subject.kernel, subject.case)
    except Exception as error:
        if subject.raised(error, experiment, "overwrites-saved", words=OF_A_SECOND_BACKWARD):
            subject.skip("overwrites-saved", "it cannot keep its graph")
        return
    subject.log.looked_for.add("overwrites-saved")
    for what, failure in ours.errors.items():
        if what == SECOND_FORWARD and _reference_raises(subject, what):
            subject.skip(what, "the reference refuses its values too", ["overwrites-saved"])
        else:
            subject.raised(failure, what, "overwrites-saved", words=OF_A_SECOND_BACKWARD)
    if len(ours.gradients) == 1 and ours.gradients[0] and SECOND_BACKWARD not in ours.errors:
        subject.skip(SECOND_BACKWARD, "autograd would refuse it", ["overwrites-saved"])
    seen = list(ours.overwritten)
    if subject.steady and not subject.found & {"overwrites-input", "stale-state"}:
        for number, gradients in enumerate(ours.gradients, 1):
            misses = subject.moves(Result(subject.plain.parts | gradients))
            seen += [f"in backward pass {number}, {miss.text}" for miss in misses]
    with suppress(Exception):
        if seen and go_back_twice(subject.reference, subject.case).overwritten:
            return
    if seen:
        subject.add("overwrites-saved", experiment, "; ".join(seen[:2]))


def _reference_raises(subject: Subject, what: str) -> bool:
    try:
        return what in go_back_twice(subject.reference, subject.case).errors
    except Exception:  # it does not run in the case's own dtypes
        return True


def go_back_twice(function: Function, case: Case) -> Kept:
    guards = Guards(ZEROS)
    placed, other = guards.place(case.tensors), guards.place(case.scaled().inputs)
    given = {values.untyped_storage() for values in placed.values() if is_plain(values)}
    saved: dict[str, Tensor] = {}
    before: dict[str, Tensor] = {}
    when: dict[str, str] = {}
    errors: dict[str, Exception] = {}

    def keep(name: str, values: Tensor) -> Tensor:
        values = values.detach()
        if is_plain(values) and values.untyped_storage() not in given:
            saved[name], before[name] = values, values.clone()
        return values

    def pack(values: Tensor) -> Tensor:
        return keep(f"saved tensor {len(saved)}, of shape {list(values.shape)},", values)

    def look(after: str) -> None:
        for name in changed(saved, before):
            when.setdefault(name, after)

    with guards, torch.autograd.graph.saved_tensors_hooks(pack, lambda values: values):
        passes = Passes(function, case, placed)
    look("the forward pass")
    for name, values in passes.outputs.items():
        keep(name, values)
    try:
        with guards:
            Passes(function, case, other)
    except Exception as error:
        errors[SECOND_FORWARD] = error
    look("the next call")
    versions = [values._version for values in saved.values()]
    with guards:
        gradients = [copies(passes.backward(retain_graph=True))]
    used_up = [name for name in changed(saved, before) if name not in when | passes.outputs]
    look("the backward pass")
    for name, values in case.incoming.items():
        overwrite(placed[name], values)
    if versions == [values._version for values in saved.values()]:  # or autograd would refuse
        try:
            with guards:
                gradients.append(copies(passes.backward()))
        except Exception as error:
            errors[SECOND_BACKWARD] = error
    for name in used_up if len(gradients) == 1 else ():  # nothing can read it again
        del when[name]
    return Kept([f"{name} changed in {step}" for name, step in when.items()], gradients, errors)
