"""Describe the operator at which two models' graphs diverge, claiming no more than is known."""

from typing import NamedTuple

import torch

from helpers.numerics.divergence.op_graph import TRITON, StopGradient, Value
from helpers.numerics.divergence.source_line import Line
from helpers.numerics.nonfinite import nonfinite_kind
from helpers.numerics.tensors import dtype_name
from helpers.runtime.text import counted, some_of

MODULE_STATE = ("the weight", "the buffer", "the attribute")  # how such a `source` starts


class Culprit(NamedTuple):
    """An operator or a compile stage. `Divergence` documents these fields, by the same names."""

    explanation: str
    operation: str | None = None
    line: Line | None = None
    line_a: Line | None = None
    candidates: tuple[tuple[str, Line | None], ...] = ()
    stage: str | None = None
    subsystem: str | None = None


class Mismatch(NamedTuple):
    """A value of model A and one of model B that should be equal, and are not.

    Attributes:
        consumer: The nearest operator of model B that computes with `b`.
        amplifier: The operator of model B that turned a rounding error into a large one.
    """

    a: Value
    b: Value
    consumer: Value | None = None
    amplifier: Value | None = None


def describe_mismatch(at: Mismatch, b_is_unmatched: bool, only_in_a: list[Value]) -> Culprit:
    """Describe a mismatch that its inputs do not explain.

    Args:
        b_is_unmatched: Whether no value of A matches `at.b`.
        only_in_a: The values that lead to `at.a`, and that no value of B matches.
    """
    a, b, consumer = at.a, at.b, at.consumer
    missing_ops = [value for value in only_in_a if value.operation]
    if b_is_unmatched and b.operation:
        found = _blame(b, _op_difference(a, b, only_in_a), a if only_in_a else None)
    elif (b_is_unmatched or a.source == b.source) and b.source.startswith(MODULE_STATE):
        found = _blame(consumer, f"{b.source} differs{_dtype_difference(a, b)}")
    elif b_is_unmatched:
        found = Culprit(f"the difference is already in {b.source}{_dtype_difference(a, b)}")
    elif missing_ops:
        found = _describe_missing(missing_ops, consumer or b)
    else:
        what = "wrong operand: it reads" if consumer else "wrong output: model B returns"
        found = _blame(consumer, f"{what} {_origin(b)}, where model A has {_origin(a)}")
    if at.amplifier:
        why = f"that is a rounding error, until {_with_line(at.amplifier)} amplifies it"
        return found._replace(explanation=f"{found.explanation}; {why}")
    return found


def describe_candidates(suspects: list[Value], stops: list[StopGradient]) -> Culprit:
    """List the operators that may hold the bug, and name their line if they share one."""
    ops = [value for value in suspects if value.operation and not value.is_uninitialized]
    located = [(op.operation, op.site.line) for op in ops]
    located += [(stop.operation, stop.line) for stop in stops]
    candidates = tuple(dict.fromkeys(located))
    sources = dict.fromkeys(value.source for value in suspects if value.source)
    if len(candidates) == 1 and not sources:  # one operator, several times on one line
        context = _backward_context(ops[0]) if ops else ""
        return Culprit(f"no tensor of model A matches its output{context}", *candidates[0])
    why = "no intermediate tensor matches model A's, so the bug is in one of these operations"
    why += " or in one that model B lacks"
    if sources:
        why += f", or in {some_of(sources)}, which model A does not have"
    if len({(op.site.grad_fn, op.site.forward_line) for op in ops}) == 1:
        why += _backward_context(ops[0])
    lines = {line for _, line in candidates}
    return Culprit(why, line=lines.pop() if len(lines) == 1 else None, candidates=candidates)


def describe_overwrite(writer: Value, reader: Value | None = None) -> Culprit:
    """Describe an in-place write that only model B makes."""
    why = "in-place write: it overwrites a tensor that model A leaves unchanged"
    if reader:
        why += f", and {_with_line(reader)} reads it afterwards"
    return _blame(writer, why)


def describe_stops(stops: list[StopGradient], in_a: bool) -> Culprit | None:
    """Describe the gradients that one model stops and the other does not. None if there is none."""
    candidates = tuple(dict.fromkeys((stop.operation, stop.line) for stop in stops))
    if not candidates:
        return None
    model, other = ("A", "B") if in_a else ("B", "A")
    why = f"model {model} stops a gradient here that model {other} propagates"
    if len(candidates) > 1:
        return Culprit(why, candidates=candidates)
    operation, line = candidates[0]
    if operation != "aten.detach":
        why += ", by running this under no_grad"
    return Culprit(why, operation, line_a=line) if in_a else Culprit(why, operation, line)


def _blame(op: Value | None, why: str, op_a: Value | None = None) -> Culprit:
    if op is None:
        return Culprit(why)
    line_a = op_a.site.line if op_a else None
    return Culprit(why + _backward_context(op), op.operation, op.site.line, line_a)


def _describe_missing(ops: list[Value], consumer: Value) -> Culprit:
    names = list(dict.fromkeys(op.operation for op in ops))
    lines = {op.site.line for op in ops}
    what = "it" if len(ops) == 1 else f"{counted(len(ops), 'operation')} ({some_of(names)})"
    return Culprit(
        f"missing operation: model A runs {what}, and model B does not"
        + _backward_context(consumer),
        operation=names[0] if len(ops) == 1 else None,
        line=consumer.site.line,
        line_a=lines.pop() if len(lines) == 1 else None,
    )


def _op_difference(a: Value, b: Value, only_in_a: list[Value]) -> str:
    """Return how B's operator differs from A's."""
    if b.overwrites is not None:
        return "it writes values that match no tensor of model A"
    if b.operation == "aten.lift_fresh":
        return "it builds a tensor from Python or NumPy data that differs from model A's"
    if b.is_uninitialized:
        return "uninitialised memory is read before it is written"
    if b.is_cast:
        source = b.inputs[0]
        return f"the cast from {_dtype(source)} to {_dtype(b)} {_cast_effect(source, b)}"
    why = _call_difference(a, b, only_in_a)
    if b.operation.startswith(TRITON):
        return f"it is no PyTorch operator, so only its arguments and outputs are compared: {why}"
    return why


def _call_difference(a: Value, b: Value, only_in_a: list[Value]) -> str:
    if not only_in_a:
        return "extra operation: model A does not run it"
    if not a.has_same_op(b):
        ops = [value for value in only_in_a if value.operation and not value.is_view] or [a]
        names = some_of(dict.fromkeys(op.operation or op.source for op in ops))
        return f"different operator: model A has {names} in its place"
    if keys := a.differing_constants(b):
        changes = (
            f"{k} is {b.constants.get(k)}, and in model A {a.constants.get(k)}" for k in keys
        )
        return f"its argument {'; '.join(changes)}"
    if len(only_in_a) > 1:
        return "model A calls it with different operands"
    if a.tensor.dtype != b.tensor.dtype:
        return f"its output is {_dtype(b)}, where model A has {_dtype(a)}, and {_cast_effect(a, b)}"
    return "its output differs for the same inputs and arguments"


def _cast_effect(before: Value, after: Value) -> str:
    if nonfinite_kind(after.tensor) and not nonfinite_kind(before.tensor):
        return "overflows"
    if after.tensor.is_floating_point() and before.tensor.is_floating_point():
        is_upcast = torch.finfo(after.tensor.dtype).eps < torch.finfo(before.tensor.dtype).eps
        return "rounds less" if is_upcast else "rounds"
    return "changes the values"


def _backward_context(op: Value) -> str:
    """Return a clause that says where in the backward pass an operator ran, if it did."""
    line, grad_fn, forward_line, is_custom = op.site
    if grad_fn is None:
        return ""
    if line == forward_line:
        return f"; in {grad_fn}, the backward of this line" if line else "; in the backward pass"
    if not is_custom:
        return "; in code that the backward pass calls, such as a hook"
    applied = f", which is applied at {forward_line.place}" if forward_line else ""
    return f"; in the backward of the autograd Function {grad_fn.removesuffix('Backward')}{applied}"


def _origin(value: Value) -> str:
    return value.source or f"the output of {_with_line(value)}"


def _with_line(op: Value) -> str:
    return f"{op.operation} ({op.site.line.place})" if op.site.line else op.operation


def _dtype(value: Value) -> str:
    return dtype_name(value.tensor.dtype)


def _dtype_difference(a: Value, b: Value) -> str:
    same = a.tensor.dtype == b.tensor.dtype
    return "" if same else f" (it is {_dtype(b)}, and in model A {_dtype(a)})"
