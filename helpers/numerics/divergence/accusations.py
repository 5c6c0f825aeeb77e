"""Say what differs at the place where two models' operators part, and no more than is known."""

import torch

from helpers.numerics.divergence.culprit import Culprit
from helpers.numerics.divergence.dataflow import Cut, Value
from helpers.numerics.divergence.descent import (
    Parting,
    changed_constants,
    is_cast,
    same_operator,
)
from helpers.numerics.divergence.source_line import Line
from helpers.numerics.divergence.unseen_code import TRITON
from helpers.numerics.nonfinite import nonfinite_kind
from helpers.numerics.tensors import dtype_name
from helpers.runtime.text import counted, some_of

STORED = ("the weight", "the buffer", "the attribute")


def of_parting(at: Parting, b_is_new: bool, lacking: list[Value]) -> Culprit:
    """`b_is_new` if A has no such value as B's. `lacking` are A's values that B does not have."""
    a, b, user = at.a, at.b, at.user
    if b_is_new and b.operation:
        found = _at(b, _how_it_differs(a, b, lacking), a if lacking else None)
    elif (b_is_new or a.source == b.source) and b.source.startswith(STORED):
        found = _at(user, f"{b.source} differs{_dtypes(a, b)}")
    elif b_is_new:
        found = Culprit(f"the difference comes in with {b.source}{_dtypes(a, b)}")
    elif steps := [value for value in lacking if value.operation]:
        found = _missing(steps, user or b)
    else:
        verb = "it is given" if user else "model B hands on"
        found = _at(user, f"{verb} {_described(b)}, where model A has {_described(a)}")
    if at.magnifier:
        why = f"that is within rounding, until {_placed(at.magnifier)} magnifies it"
        return found._replace(explanation=f"{found.explanation}; {why}")
    return found


def of_several(suspects: list[Value], cuts: list[Cut]) -> Culprit:
    """No single operation. The line is named if they all share one."""
    steps = [value for value in suspects if value.operation and not value.is_blank]
    named = [(value.operation, value.site.line) for value in steps]
    candidates = tuple(dict.fromkeys([*named, *((cut.operation, cut.line) for cut in cuts)]))
    lines = {line for _, line in candidates}
    why = "the models share no value along these steps, so any of them may be wrong, or one missing"
    if sources := [value.source for value in suspects if value.source]:
        why += f", or in {some_of(dict.fromkeys(sources))}, which model A does not have"
    sites = {value.site[1:] for value in steps}
    why += _backward(steps[0]) if len(sites) == 1 else ""
    line = lines.pop() if len(lines) == 1 else None
    if len(candidates) == 1 and not sources:  # one operator, several times on one line
        return Culprit(f"model A computes other values there{_backward(steps[0])}", *candidates[0])
    return Culprit(why, line=line, candidates=candidates)


def of_overwriting(writer: Value, reader: Value | None = None) -> Culprit:
    later = f", and {_placed(reader)} reads it afterwards" if reader else ""
    return _at(writer, f"it overwrites a value that model A leaves as it is{later}")


def of_cuts(ours: list[Cut], theirs: list[Cut]) -> Culprit | None:
    """One model stops a gradient that the other lets through."""
    cuts = theirs or ours
    places = tuple(dict.fromkeys((cut.operation, cut.line) for cut in cuts))
    if not places:
        return None
    stops, passes = "BA" if theirs else "AB"
    why = f"model {stops} stops a gradient here that model {passes} lets through"
    if len(places) > 1:
        return Culprit(why, candidates=places)
    (operation, line), *_ = places
    why += "" if operation == "aten.detach" else ", by running this without gradients"
    return Culprit(why, operation, line) if theirs else Culprit(why, operation, line_a=line)


def _at(value: Value | None, why: str, counterpart: Value | None = None) -> Culprit:
    if value is None:
        return Culprit(why)
    line_a = counterpart.site.line if counterpart else None
    return Culprit(why + _backward(value), value.operation, value.site.line, line_a)


def _missing(steps: list[Value], near: Value) -> Culprit:
    names = list(dict.fromkeys(value.operation for value in steps))
    lines: set[Line | None] = {value.site.line for value in steps}
    what = "it" if len(steps) == 1 else f"{counted(len(steps), 'step')} ({some_of(names)})"
    return Culprit(
        f"model A has {what}, and model B goes on without{_backward(near)}",
        operation=names[0] if len(steps) == 1 else None,
        line=near.site.line,
        line_a=lines.pop() if len(lines) == 1 else None,
    )


def _how_it_differs(a: Value, b: Value, lacking: list[Value]) -> str:
    if b.overwrites is not None:
        return "it writes values that model A does not have"
    if b.operation == "aten.lift_fresh":
        return "it takes in other values from Python or NumPy, which no PyTorch operator made"
    if b.is_blank:
        return "this memory is read before it is written"
    if is_cast(b):
        return f"the cast from {_dtype(b.inputs[0])} to {_dtype(b)} {_loss(b.inputs[0], b)}"
    unseen = "it is no PyTorch operator, so it is seen only from outside: "
    start = unseen if b.operation.startswith(TRITON) else ""
    if not lacking:
        return f"{start}model A has no such step"
    if not same_operator(a, b):
        steps = [value for value in lacking if value.operation and not value.is_view] or [a]
        names = some_of(dict.fromkeys(value.operation or value.source for value in steps))
        return f"{start}model A has {names} in its place"
    if keys := changed_constants(a, b):
        changes = (
            f"{k} is {b.constants.get(k)}, and in model A {a.constants.get(k)}" for k in keys
        )
        return f"{start}its argument {'; '.join(changes)}"
    if lacking[1:]:
        return f"{start}model A gives it other operands"
    if a.values.dtype != b.values.dtype:
        return f"{start}it gives {_dtype(b)}, where model A has {_dtype(a)}, and {_loss(a, b)}"
    return f"{start}it gives another result for the same inputs and arguments"


def _loss(exact: Value, stored: Value) -> str:
    if nonfinite_kind(stored.values) and not nonfinite_kind(exact.values):
        return "overflows"
    if stored.values.is_floating_point() and exact.values.is_floating_point():
        finer = torch.finfo(stored.values.dtype).eps < torch.finfo(exact.values.dtype).eps
        return "rounds less" if finer else "rounds"
    return "changes the values"


def _backward(value: Value) -> str:
    line, node, forward, is_custom = value.site
    if node is None:
        return ""
    if line == forward:
        return f"; in {node}, the backward of this line" if line else "; in the backward pass"
    if not is_custom:
        return "; in code that the backward pass calls, such as a hook"
    called = f", which is applied at {forward.place}" if forward else ""
    return f"; in the backward of the autograd Function {node.removesuffix('Backward')}{called}"


def _described(value: Value) -> str:
    return value.source or f"the result of {_placed(value)}"


def _placed(value: Value) -> str:
    return f"{value.operation} ({value.site.line.place})" if value.site.line else value.operation


def _dtype(value: Value) -> str:
    return dtype_name(value.values.dtype)


def _dtypes(a: Value, b: Value) -> str:
    same = a.values.dtype == b.values.dtype
    return "" if same else f" (it is {_dtype(b)}, and in model A {_dtype(a)})"
