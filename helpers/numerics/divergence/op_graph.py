"""Record the dataflow graph of some code: each tensor, with its operator, inputs and source line.

A dispatch mode sees PyTorch's operators, and a wrapper sees Triton's launches. A write by anything
else, such as NumPy, shows as a tensor whose contents have changed since they were recorded.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes

from helpers.numerics.comparison import compare
from helpers.numerics.divergence.source_line import (
    Line,
    calling_line,
    in_autograd_function,
    is_internal,
    line_in_traceback,
    model_frames,
)
from helpers.numerics.modes import EagerDispatchMode
from helpers.numerics.nested import tensors_in
from helpers.numerics.nonfinite import UNSEEN
from helpers.numerics.report import Skip, noting_failure
from helpers.numerics.tensors import as_dense, is_plain

MAX_BYTES, MAX_VALUES = 256 << 20, 20_000
COPY_OPS = {"clone", "detach", "alias", "_to_copy", "copy_"}
OP_ALIASES = {"_unsafe_view": "view", "_reshape_alias": "view"}
IGNORED_ARGS = {
    *("device", "layout", "pin_memory", "non_blocking", "memory_format"),
    *("dtype", "out", "generator"),
}
RECORDER_FUNCTIONS = ("__torch_dispatch__", "enter_call", "leave_call")  # the mode and the hooks
EXTERNAL = "a tensor from outside this call"
TRITON = "Triton kernel"
FILL_VALUE = 77  # for uninitialised memory, so that two runs hold the same there

# A value's number, and a function to call with its live tensor as soon as that is computed.
ValueHook = tuple[int, Callable[[Tensor], None]]


class Site(NamedTuple):
    """Where an operator ran.

    Attributes:
        grad_fn: In the backward pass, the name of the autograd node.
        forward_line: The line that created that node.
        is_custom: Whether the node is a custom autograd Function's.
    """

    line: Line | None = None
    grad_fn: str | None = None
    forward_line: Line | None = None
    is_custom: bool = False


@dataclass(eq=False)
class Value:
    """A node of the graph: one tensor, as it was when it was computed.

    Attributes:
        number: Its index in the graph's `values`.
        constants: The operator's arguments that are not tensors.
        source: In place of an `operation`, what an input of the graph is, such as a weight.
        is_opaque: Whether equal inputs and constants may give another result.
        is_uninitialized: Whether `empty` or its like allocated it.
        overwrites: The number of the value that code outside the dispatcher wrote over.
        in_place: What this memory held before, and the operator that wrote to it.
    """

    tensor: Tensor
    number: int
    operation: str = ""
    site: Site = Site()  # noqa: RUF009
    inputs: Sequence["Value"] = ()
    constants: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    is_view: bool = False
    is_opaque: bool = False
    is_uninitialized: bool = False
    overwrites: int | None = None
    in_place: tuple["Value", "Value"] | None = None

    @property
    def op_name(self) -> str:
        """The operator's bare name, which its in-place variant and its aliases share."""
        name = self.operation.removeprefix("aten.").removesuffix("_")
        return OP_ALIASES.get(name, name)

    @property
    def is_cast(self) -> bool:
        """Whether it only converts its input to another dtype."""
        same_shape = len(self.inputs) == 1 and self.inputs[0].tensor.shape == self.tensor.shape
        return same_shape and self.op_name in ("_to_copy", "copy")

    def has_same_op(self, other: "Value") -> bool:
        """Return whether both come from one operator, with as many tensor inputs."""
        same_arity = len(self.inputs) == len(other.inputs)
        return bool(self.operation) and self.op_name == other.op_name and same_arity

    def differing_constants(self, other: "Value") -> list[str]:
        """Return the names of the non-tensor arguments that differ."""
        names = self.constants | other.constants
        return [name for name in names if self._canonical(name) != other._canonical(name)]

    def _canonical(self, name: str) -> object:
        """Return a constant with negative dims and sizes resolved, and NaN equal to itself."""
        constant = self.constants.get(name)
        if name.startswith("dim") and self.inputs and constant is not None:
            ndim = max(1, self.inputs[0].tensor.ndim + (self.op_name in ("unsqueeze", "stack")))
            return [d % ndim for d in constant] if isinstance(constant, list) else constant % ndim
        if name == "size" and self.is_view:
            return self.tensor.shape
        return "nan" if isinstance(constant, float) and math.isnan(constant) else constant


class StopGradient(NamedTuple):
    """A value through which no gradient flows, because of `detach` or `no_grad`."""

    value: Value
    operation: str
    line: Line | None


class OpGraph(EagerDispatchMode):
    """Records operators while `active`, and the backward of those that ran in anomaly mode.

    Attributes:
        values: In the order in which they were computed.
        stops: Where gradients were stopped.
        sources: A name for the storage of each weight and buffer.
        weights: The storages that are never written, and so need no copy.
        failures: Why the recording stopped early, if it did.
    """

    def __init__(self, hook: ValueHook | None = None) -> None:
        super().__init__()
        self.values: list[Value] = []
        self.stops: list[StopGradient] = []
        self.sources: dict[torch.UntypedStorage, str] = {}
        self.weights: set[torch.UntypedStorage] = set()
        self.failures: list[str] = []
        self.active = False
        self._hook, self._bytes = hook, 0
        # By storage: each view's last value with the count of writes then, and all the writes.
        self._views: WeakKeyDictionary[Any, dict[Any, tuple[Value, int]]] = WeakKeyDictionary()
        self._writes: WeakKeyDictionary[Any, list[tuple[Value, Value]]] = WeakKeyDictionary()
        self._detached: dict[Value, Line | None] = {}

    @contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """Enclose the recorder's own work. It is not recorded, and an error ends the recording."""
        with (
            noting_failure(self.failures, "record the operators"),
            _disable_current_modes(),
            torch.no_grad(),
        ):
            yield

    def is_recording(self) -> bool:
        """Return whether an operator that runs now belongs to the watched code."""
        if self.failures:
            return False
        node: Any = torch._C._current_autograd_node()
        return self.active if node is None else "traceback_" in node.metadata

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator, and record it if it is watched or touches a recorded tensor."""
        recording, grad_enabled = self.is_recording(), torch.is_grad_enabled()
        if self.failures or not (recording or func._schema.is_mutable or name == "add"):
            return func(*args, **kwargs)
        arguments = {one.name: one.default_value for one in func._schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False)) | kwargs
        read, written = _read_and_written(name, func, arguments)
        if not recording and not self._touches_graph(name, read, written):
            return func(*args, **kwargs)
        op = Value(torch.empty(0), 0, str(func.overloadpacket), is_view=func.is_view)
        with self.bookkeeping():
            op.site, op.constants = _current_site(), _constants(arguments)
            op.is_uninitialized = "empty" in name
            op.is_opaque = func.namespace != "aten" or _is_random(name, func)
            if name == "lift_fresh":
                op.is_view, op.is_opaque = False, True
            elif recording or not written:
                op.inputs = [self.value_of(x) for x in read]
                self._note_stops(op, read, grad_enabled)
        result = func(*args, **kwargs)
        with self.bookkeeping():
            outputs = {id(x): x for x in (*(x for _, x in tensors_in(result)), *written)}
            self.add_op(op, list(outputs.values()), written, is_copy=name in COPY_OPS)
        return result

    def add_op(
        self, op: Value, outputs: list[Tensor], written: list[Tensor], is_copy: bool = False
    ) -> None:
        """Add the outputs of one operator or kernel, of which `written` changed in place."""
        first_input = op.inputs[0] if op.inputs else None
        for index, tensor in enumerate(outputs):
            if op.is_uninitialized and is_plain(tensor):
                tensor.fill_(FILL_VALUE)
            if is_copy and first_input and is_unchanged(first_input.tensor, tensor):
                value = first_input
            else:
                constants = op.constants | ({"result": index} if index else {})
                value = self._append(tensor, replace(op, constants=constants))
            if any(tensor is x for x in written):
                old, _ = self._lookup(tensor)
                if old and value is not first_input:
                    value.in_place = old, op
                self._writes.setdefault(tensor.untyped_storage(), []).append((value, op))
            self._bind(tensor, value)

    def add_input(self, tensor: Tensor, source: str) -> None:
        """Add a tensor that other code computed, such as a submodule's output."""
        old, _ = self._lookup(tensor)
        self._bind(tensor, self._append(tensor, source=source, in_place=old and old.in_place))

    def value_of(self, tensor: Tensor) -> Value:
        """Return the node for a tensor's present contents, and add one if they have changed."""
        storage = tensor.untyped_storage()
        old, writes_seen = self._lookup(tensor)
        if old and (storage in self.weights or is_unchanged(old.tensor, tensor)):
            return old
        if old is None:
            new = self._append(tensor, source=self.sources.get(storage, EXTERNAL))
        elif writes := self._writes.get(storage, [])[writes_seen:]:
            inputs, last = [old, *(value for value, _ in writes)], writes[-1][1]
            new = self._append(tensor, operation=last.operation, site=last.site, inputs=inputs)
            new.constants, new.is_view = {"writes through a view": True}, True
            new.in_place = old, last
        else:
            new = self._append(tensor, operation=UNSEEN, is_opaque=True, overwrites=old.number)
        self._bind(tensor, new)
        return new

    def _touches_graph(self, name: str, read: list[Tensor], written: list[Tensor]) -> bool:
        """Return whether other code overwrites a recorded tensor, or accumulates its gradient."""
        accumulates = name in ("add", "add_") and torch._C._current_autograd_node() is not None
        tensors = read if accumulates else written
        return any(is_plain(x) and x.untyped_storage() in self._views for x in tensors)

    def _note_stops(self, op: Value, read: list[Tensor], grad_enabled: bool) -> None:
        if op.site.grad_fn or op.is_uninitialized or in_autograd_function(sys._getframe()):
            return
        for tensor, value in zip(read, op.inputs, strict=True):
            if tensor.requires_grad and op.operation == "aten.detach":
                # Autograd also detaches what it saves, so this counts only once it is used.
                self._detached[value] = op.site.line
            elif tensor.requires_grad and not grad_enabled:
                self.stops.append(StopGradient(value, op.operation, op.site.line))
            elif not tensor.requires_grad and value in self._detached:
                self.stops.append(StopGradient(value, "aten.detach", self._detached.pop(value)))

    def _append(self, tensor: Tensor, op: Value | None = None, **fields: Any) -> Value:
        number, is_weight = len(self.values), tensor.untyped_storage() in self.weights
        if not is_weight:
            self._bytes += tensor.numel() * tensor.itemsize
        if self._bytes > MAX_BYTES or number >= MAX_VALUES:
            limits = f"{MAX_BYTES >> 20} MiB or {MAX_VALUES:,} tensors"
            raise Skip(f"the call computes more than {limits}; use shorter inputs")
        if self._hook and self._hook[0] == number:
            self._hook[1](tensor)
        kept = as_dense(tensor) if is_weight else as_dense(tensor).clone()
        self.values.append(replace(op or Value(kept, 0), tensor=kept, number=number, **fields))
        return self.values[-1]

    def _lookup(self, tensor: Tensor) -> tuple[Value | None, int]:
        """Return a tensor's last known value, and how many writes to its storage that includes."""
        return self._views.get(tensor.untyped_storage(), {}).get(_view_key(tensor), (None, 0))

    def _bind(self, tensor: Tensor, value: Value) -> None:
        storage = tensor.untyped_storage()
        writes_seen = len(self._writes.get(storage, []))
        self._views.setdefault(storage, {})[_view_key(tensor)] = value, writes_seen


def is_unchanged(kept: Tensor, tensor: Tensor) -> bool:
    """Return whether a tensor has the values of a recorded copy, in any dtype, on any device."""
    tensor = as_dense(tensor).to(kept.device)
    if kept.shape != tensor.shape:
        return False
    if kept.dtype == tensor.dtype and kept.itemsize > 1 and torch.equal(kept, tensor):
        return True
    return compare(tensor, kept).equal


def _current_site() -> Site:
    line = calling_line(sys._getframe())
    node: Any = torch._C._current_autograd_node()
    if node is None:
        return Site(line)
    forward = line_in_traceback("".join(node.metadata.get("traceback_", ())))
    return Site(line or forward, node.name(), forward, isinstance(node, BackwardCFunction))


def _read_and_written(
    name: str, func: Any, arguments: dict[str, Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors whose values an operator reads, and those that it writes."""
    mutated = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    written = [x for _, x in tensors_in([arguments[key] for key in mutated])]
    if name.endswith("_like") or name.startswith("new_"):
        return [], written
    unread = {"out", "self"} if name in ("copy_", "fill_", "zero_") else {"out"}
    read = [x for _, x in tensors_in({k: v for k, v in arguments.items() if k not in unread})]
    return read, written


def _constants(arguments: dict[str, Any]) -> dict[str, Any]:
    return {k: x for k, x in arguments.items() if k not in IGNORED_ARGS and not list(tensors_in(x))}


def _is_random(name: str, func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name


def _view_key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@contextmanager
def triton_launches(graph: OpGraph) -> Iterator[None]:
    """Record each `kernel[grid](...)` as one operator, whose outputs are the tensors it changes."""
    jit = sys.modules.get("triton.runtime.jit")
    if jit is None:
        yield
        return
    with_grid = jit.KernelInterface.__getitem__

    def watched(kernel: Any, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> Any:
            named = dict(zip(getattr(kernel, "arg_names", ()), args, strict=False)) | kwargs
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            op, before = Value(torch.empty(0), 0, is_opaque=True), []
            if graph.is_recording():
                with graph.bookkeeping():
                    before = [graph.value_of(x) for x in tensors]
                    op.operation, op.site = f"{TRITON} {_kernel_name(kernel)}", _current_site()
                    op.inputs = [value for value in before if not value.is_uninitialized]
                    op.constants = {k: x for k, x in named.items() if isinstance(x, int | float)}
            with _disable_current_modes():  # the interpreter and the autotuner call operators
                result = with_grid(kernel, grid)(*args, **kwargs)
            with graph.bookkeeping():
                pairs = zip(tensors, before, strict=False)
                written = [x for x, old in pairs if not is_unchanged(old.tensor, x)]
                graph.add_op(op, written, written)
            return result

        return launch

    with patch.object(jit.KernelInterface, "__getitem__", watched):
        yield


def _kernel_name(kernel: Any) -> str:
    while hasattr(kernel, "fn"):  # past the autotuner and heuristics
        kernel = kernel.fn
    return str(kernel.__name__)


def locate_write(value: Value, rerun: Callable[[ValueHook], Any]) -> None:
    """Set the source line of a value that was written outside the dispatcher, by one more run."""
    if value.overwrites is not None:
        watchpoint = Watchpoint()
        try:
            rerun((value.overwrites, watchpoint.start))
        finally:
            watchpoint.stop()
        value.site = value.site._replace(line=watchpoint.line)


class Watchpoint:
    """Checks one tensor after every line of Python, as a debugger's watchpoint does.

    Attributes:
        line: The line during which the tensor changed.
    """

    def __init__(self) -> None:
        self.line: Line | None = None
        self._running: Line | None = None
        self._watched: tuple[Tensor, Tensor] | None = None
        self._old_tracer = sys.gettrace()
        self._frames: list[tuple[FrameType, Any]] = []

    def start(self, tensor: Tensor) -> None:
        """Trace the model's frames, those that are already running too."""
        self._watched = tensor.detach().clone(), tensor
        self._running = calling_line(sys._getframe())
        self._frames = [(frame, frame.f_trace) for frame in model_frames(sys._getframe())]
        for frame, _ in self._frames:
            frame.f_trace = self._trace
        sys.settrace(self._trace)

    def stop(self) -> None:
        """Restore the earlier tracers, such as a debugger's."""
        if self._watched:
            sys.settrace(self._old_tracer)
            for frame, tracer in self._frames:
                frame.f_trace = tracer
        self._watched, self._frames = None, []

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._watched is None or is_internal(frame) or _is_called_by_recorder(frame):
            return None
        with _disable_current_modes():
            unchanged = is_unchanged(*self._watched)
        if not unchanged:
            self.line = self._running
            self.stop()
            return None
        self._running = calling_line(frame.f_back if event == "return" else frame)
        return self._trace


def _is_called_by_recorder(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name not in RECORDER_FUNCTIONS:
        frame = frame.f_back
    return frame is not None
