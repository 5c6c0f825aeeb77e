"""Narrow a divergence down from a module to a stage of `torch.compile`, or to an operator.

This runs the models for the two searches, `find_stage` and `find_operation`, which know nothing of
traces or of how modules are paired.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from helpers.numerics.divergence.call_watching import Target, record_call
from helpers.numerics.divergence.compile_stages import find_stage
from helpers.numerics.divergence.isolation import Live
from helpers.numerics.divergence.judging import Judge
from helpers.numerics.divergence.locate import nan_origin
from helpers.numerics.divergence.messages import Culprit, describe_overwrite
from helpers.numerics.divergence.op_graph import locate_write
from helpers.numerics.divergence.op_search import ONE_SIDED, find_operation
from helpers.numerics.divergence.outcome import ONLY_FUSED, Divergence
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.nonfinite import nonfinite_kind
from helpers.numerics.report import noting_failure
from helpers.numerics.trace.data import Call, Slot
from helpers.numerics.trace.record import observe


def with_culprit(
    found: Divergence, judge: Judge, live: Live, search_again: Callable[[], Divergence | None]
) -> Divergence:
    """Return the divergence with its compile stage or its operator, or with why neither is known.

    Args:
        judge: That of the runs in which it was found.
        search_again: Repeats the search that gave `found`.
    """

    def run_models() -> None:
        for program in (live.a, live.b):
            observe(replace(program, unfused=False), live.store, None, lambda slot, values: None)

    def reproduces() -> bool:
        again, call = search_again(), (found.module, found.call, found.backward)
        return again is not None and any(x[:3] == call and x.role != "agrees" for x in again.layers)

    notes = list(found.notes)
    culprit = find_stage(run_models, reproduces, notes)
    if culprit is None or culprit.stage == "none":
        stage = culprit.stage if culprit else None
        culprit = _operation(found, judge, live, notes)._replace(stage=stage)
    return replace(found, notes=tuple(notes), **culprit._asdict())


def _operation(found: Divergence, judge: Judge, live: Live, notes: list[str]) -> Culprit:
    failures: list[str] = []
    with noting_failure(failures, "compare the operators"):
        return _search_module(found, judge, live, notes)
    return Culprit(failures[0])


def _search_module(found: Divergence, judge: Judge, live: Live, notes: list[str]) -> Culprit:
    """Choose the call to record and the tensor to explain, and search that call's own code."""
    pairing = judge.pairing
    if ONLY_FUSED in found.notes:
        return Culprit("it is in fused code, which runs different operators when they are recorded")
    if not pairing.same_inputs and (found.maker is None or live.a.select):
        return Culprit("the models' inputs differ, so intermediate tensors cannot be matched")
    call, callee = Call(found.module, found.call, found.backward), None
    while found.maker is not None and found.maker != call.module:
        caller = pairing.paired_caller(call)
        if caller is None:
            return _side_effect(pairing, live, found.maker, notes)
        call, callee = caller, call
    wrong: Slot | None = Slot(call, found.output)
    if callee:
        wrong = max(pairing.inputs(callee), key=judge.error, default=None)
    if wrong is None or wrong in pairing.transposed:
        return Culprit("the tensor has a different layout in each model")
    culprit = _search_call(judge, live, call, wrong, notes)
    if not callee:  # if one model has no such gradient, a caller may have stopped it
        for caller in pairing.paired_callers(call):
            if culprit.explanation != ONE_SIDED:
                break
            culprit = _search_call(judge, live, caller, wrong, notes)
    return culprit


def _search_call(judge: Judge, live: Live, call: Call, wrong: Slot, notes: list[str]) -> Culprit:
    """Search one call. B's submodules return A's outputs, so none of their errors comes in."""
    pairing, call = judge.pairing, call.in_forward()
    a = record_call(live.a, live.store, call, pairing.calls, Target(wrong))
    record_b = partial(
        record_call,
        live.b,
        live.store,
        pairing.calls[call],
        set(pairing.calls.values()),
        Target(pairing.slot_in_b(wrong)),
        pairing.patch_from_a(live.b.select),
    )
    dtype, backward = judge.dtypes[call], wrong.call.backward
    return find_operation(a, record_b, dtype, judge.error(wrong), backward, notes)


def _side_effect(pairing: Pairing, live: Live, module: str, notes: list[str]) -> Culprit:
    """Find where a module elsewhere in the model overwrote a saved tensor, or produced a NaN."""
    calls = [call_b for call_a, call_b in pairing.calls.items() if call_a.module == module]
    paired = set(pairing.calls.values())
    for slot, seen_by_autograd in pairing.b.overwritten.items():
        if slot.call in calls and not seen_by_autograd:
            target = Target(slot, after_call=True)
            record = partial(record_call, live.b, live.store, slot.call, paired, target, None)
            if value := record(None).target:
                locate_write(value, record)
                return describe_overwrite(value.in_place[1] if value.in_place else value)
    if origin := nan_origin(live.b, notes):
        graph = record_call(live.b, live.store, calls[0], paired, None).graph
        nonfinite = (x for x in graph.values if nonfinite_kind(x.tensor) == origin.kind)
        line = next((x.site.line for x in nonfinite if x.operation == origin.operation), None)
        return Culprit(f"it produces the first {origin.kind}", origin.operation, line)
    return Culprit(f"the outputs of {module or 'the model'} that were compared agree")
