"""Narrow a divergence down from a module to a stage of `torch.compile`, or to an operator.

This runs the models for the two searches, `find_stage` and `find_operation`, which know nothing of
traces or of how modules are paired.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from helpers.numerics.divergence.attribution import error_between
from helpers.numerics.divergence.blame import nan_origin
from helpers.numerics.divergence.call_watching import Target, WatchedCall
from helpers.numerics.divergence.compile_stages import find_stage
from helpers.numerics.divergence.messages import Culprit, describe_overwrite
from helpers.numerics.divergence.op_graph import ValueHook, locate_write
from helpers.numerics.divergence.op_search import ONE_SIDED, Recording, find_operation
from helpers.numerics.divergence.outcome import SEALED, Divergence
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.divergence.precisions import precisions
from helpers.numerics.divergence.sensitivity import with_part
from helpers.numerics.divergence.tracing import Call, Patch, Trace
from helpers.numerics.nonfinite import nonfinite_kind
from helpers.numerics.report import noting_failure


class WrongTensor(NamedTuple):
    """Where each model has the tensor to explain, and how far apart the two are."""

    in_a: Target
    in_b: Target
    error: float


def with_culprit(
    found: Divergence,
    pairing: Pairing,
    dtype: torch.dtype | None,
    search_again: Callable[[], Divergence | None],
) -> Divergence:
    """Return the divergence with its compile stage or its operator, or with why neither is known.

    Args:
        dtype: The precision that the user stated.
        search_again: Repeats the search that gave `found`.
    """

    def run_models() -> None:
        for trace in (pairing.a, pairing.b):
            Trace(trace.run._replace(opened=False))

    def reproduces() -> bool:
        again, call = search_again(), (found.module, found.call, found.backward)
        return again is not None and any(x[:3] == call and x.role != "agrees" for x in again.layers)

    notes = list(found.notes)
    culprit = find_stage(run_models, reproduces, notes)
    if culprit is None or culprit.stage == "none":
        stage = culprit.stage if culprit else None
        culprit = _operation(found, pairing, dtype, notes)._replace(stage=stage)
    return replace(found, notes=tuple(notes), **culprit._asdict())


def _operation(
    found: Divergence, pairing: Pairing, dtype: torch.dtype | None, notes: list[str]
) -> Culprit:
    failures: list[str] = []
    with noting_failure(failures, "compare the operators"):
        return _search_module(found, pairing, dtype, notes)
    return Culprit(failures[0])


def _search_module(
    found: Divergence, pairing: Pairing, dtype: torch.dtype | None, notes: list[str]
) -> Culprit:
    """Choose the call to record and the tensor to explain, and search that call's own code."""
    if SEALED in found.notes:
        return Culprit("it is in fused code, which runs different operators when they are recorded")
    if not pairing.same_inputs and (found.maker is None or pairing.a.run.select):
        return Culprit("the models' inputs differ, so intermediate tensors cannot be matched")
    call, callee = Call(found.module, found.call, found.backward), None
    while found.maker is not None and found.maker != call.module:
        caller = pairing.paired_caller(call)
        if caller is None:
            return _side_effect(pairing, found.maker)
        call, callee = caller, call
    wrong = _worst_input(pairing, callee) if callee else _output(pairing, call, found.output)
    if wrong is None:
        return Culprit("the tensor has a different layout in each model")
    dtypes = precisions(pairing, dtype)
    culprit = _search_call(pairing, call, wrong, dtypes[call], notes)
    # If one model has no such gradient, a caller may have stopped it.
    while not callee and culprit.explanation == ONE_SIDED:
        caller = pairing.paired_caller(call)
        if caller is None:
            break
        call, culprit = caller, _search_call(pairing, caller, wrong, dtypes[caller], notes)
    return culprit


def _search_call(
    pairing: Pairing, call: Call, wrong: WrongTensor, dtype: torch.dtype, notes: list[str]
) -> Culprit:
    """Search one call. B's submodules return A's outputs, so none of their errors comes in."""
    place_in_a = {place_b: place_a for place_a, place_b in pairing.places.items()}

    def use_output_of_a(call_b: Call, path: str, tensor: Tensor) -> Tensor:
        if (call_b, path) not in place_in_a:
            return tensor
        call_a, path_a = place_in_a[call_b, path]
        return with_part(tensor, pairing.a.made[call_a][path_a], pairing.b.run.select)

    call = call.going(False)
    a = WatchedCall(pairing.a.run, call, pairing.calls, wrong.in_a)
    record_b = partial(_record_b, pairing, pairing.calls[call], wrong.in_b, use_output_of_a)
    backward = wrong.in_b.call.backward
    return find_operation(
        Recording(a.flow, a.result), record_b, dtype, wrong.error, backward, notes
    )


def _side_effect(pairing: Pairing, module: str) -> Culprit:
    """Find where a module elsewhere in the model overwrote a saved tensor, or produced a NaN."""
    calls = [call_b for call_a, call_b in pairing.calls.items() if call_a.module == module]
    for (call, path), seen_by_autograd in pairing.b.overwrote.items():
        if call in calls and not seen_by_autograd:
            record = partial(_record_b, pairing, call, Target(call, path, "left"), None)
            if value := record(None).target:
                locate_write(value, record)
                return describe_overwrite(value.in_place[1] if value.in_place else value)
    if origin := nan_origin(pairing.b):
        graph = _record_b(pairing, calls[0], Target(calls[0], "", "none"), None, None).graph
        nonfinite = (x for x in graph.values if nonfinite_kind(x.tensor) == origin.kind)
        line = next((x.site.line for x in nonfinite if x.operation == origin.operation), None)
        return Culprit(f"it produces the first {origin.kind}", origin.operation, line)
    return Culprit(f"the outputs of {module or 'the model'} that were compared agree")


def _record_b(
    pairing: Pairing, call: Call, target: Target, patch: Patch | None, hook: ValueHook | None
) -> Recording:
    watched = WatchedCall(pairing.b.run, call, set(pairing.calls.values()), target, patch, hook)
    return Recording(watched.flow, watched.result)


def _output(pairing: Pairing, call: Call, path: str) -> WrongTensor | None:
    """Return a call's output or gradient, unless model B stores it transposed."""
    if (call, path) in pairing.turned:
        return None
    actual = pairing.from_b(pairing.b, (call, path))
    assert actual is not None
    error = error_between(actual, pairing.a.made[call][path])
    return WrongTensor(
        Target(call, path, "made"), Target(*pairing.places[call, path], "made"), error
    )


def _worst_input(pairing: Pairing, call: Call) -> WrongTensor | None:
    """Return the input of a call that differs most, if any can be compared."""
    call_b = pairing.calls[call.going(False)].going(call.backward)
    inputs_a, inputs_b = pairing.a.given[call], pairing.b.given[call_b]
    inputs = [
        WrongTensor(
            Target(call, path_a, "given"),
            Target(call_b, path_b, "given"),
            error_between(inputs_b[path_b], inputs_a[path_a]),
        )
        for path_a, path_b in pairing.inputs(call).items()
    ]
    return max(inputs, key=lambda wrong: wrong.error, default=None)
