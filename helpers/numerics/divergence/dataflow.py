"""Keep each value that some code computes, with the operator and the inputs that made it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes

from helpers.numerics.comparison import compare
from helpers.numerics.divergence.source_line import Line, calling_line, in_function, line_in
from helpers.numerics.modes import EagerDispatchMode
from helpers.numerics.nested import tensors_in
from helpers.numerics.nonfinite import UNSEEN
from helpers.numerics.tensors import as_dense, is_plain

MOST_BYTES, MOST_VALUES = 256 << 20, 20_000
COPIES = {"clone", "detach", "alias", "_to_copy", "copy_"}
PLACEMENT = {"device", "layout", "pin_memory", "non_blocking", "memory_format", "dtype", "out"}
OUTSIDE = "a tensor from outside this call"
FILLER = 77  # for memory that is not yet written, so that two runs hold the same there
Visit = tuple[int, Callable[[Tensor], None]]


class Site(NamedTuple):
    """Where an operator ran. Going backward, `node` is autograd's and `forward` is its line."""

    line: Line | None
    node: str | None = None
    forward: Line | None = None
    is_custom: bool = False


NOWHERE = Site(None)


@dataclass(eq=False)
class Value:
    """One tensor as it was when it was made. What came from elsewhere has a `source` instead."""

    values: Tensor
    number: int
    operation: str = ""
    site: Site = NOWHERE
    inputs: Sequence["Value"] = ()
    constants: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    is_view: bool = False
    is_opaque: bool = False  # equal inputs and constants need not give an equal result
    is_blank: bool = False
    overwrites: int | None = None  # the value that unseen code wrote over
    in_place: tuple["Value", "Value"] | None = None  # what this memory held, and what wrote to it


class Cut(NamedTuple):
    """A value through which no gradient flows back."""

    value: Value
    operation: str
    line: Line | None


class Dataflow(EagerDispatchMode):
    """Records while `active`, and going backward, under the nodes that were made meanwhile.

    Attributes:
        values: In the order in which they were made.
        cuts: Where `detach` or `no_grad` stopped a gradient.
        sources: Names for the memory of weights and buffers.
        failure: Why the recording stopped early, if it did.
        visit: A value's number, and what to do with its tensor as soon as it is made.
    """

    def __init__(self, visit: Visit | None = None) -> None:
        super().__init__()
        self.values: list[Value] = []
        self.cuts: list[Cut] = []
        self.sources: dict[Any, str] = {}
        self.weights: set[Any] = set()
        self.failure, self.active, self.visit, self._bytes = "", False, visit, 0
        self._views: WeakKeyDictionary[Any, dict[Any, tuple[Value, int]]] = WeakKeyDictionary()
        self._writes: WeakKeyDictionary[Any, list[tuple[Value, Value]]] = WeakKeyDictionary()
        self._detached: dict[Value, Line | None] = {}

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For the recording's own work, which the model must neither see nor fail by."""
        try:
            with _disable_current_modes(), torch.no_grad():
                yield
        except Exception as error:
            self.failure = self.failure or str(error).partition("\n")[0]

    def is_recording(self) -> bool:
        node: Any = torch._C._current_autograd_node()
        return not self.failure and (self.active if node is None else "traceback_" in node.metadata)

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        own, differentiates = self.is_recording(), torch.is_grad_enabled()
        if not (own or func._schema.is_mutable or name == "add") or self.failure:
            return func(*args, **kwargs)
        given = {one.name: one.default_value for one in func._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        written = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        changed = [x for _, x in tensors_in([given[key] for key in written])]
        unread = {"out", "self"} if name in ("copy_", "fill_", "zero_") else {"out"}
        read = [x for _, x in tensors_in({k: v for k, v in given.items() if k not in unread})]
        read = [] if name.endswith("_like") or name.startswith("new_") else read
        if not own and not self._touches_ours(name, read, changed):
            return func(*args, **kwargs)
        step = Value(torch.empty(0), 0, str(func.overloadpacket), is_view=func.is_view)
        with self.aside():
            step.site, step.constants = current_site(), _constants(given)
            step.is_blank = "empty" in name
            step.is_opaque = func.namespace != "aten" or _is_random(func, name)
            if name == "lift_fresh":
                step.is_view, step.is_opaque = False, True
            elif own or not changed:
                step.inputs = [self.value_of(x) for x in read]
                self._note_cuts(step, read, differentiates)
        result = func(*args, **kwargs)
        with self.aside():
            made = {id(x): x for x in (*(x for _, x in tensors_in(result)), *changed)}
            self.record(step, list(made.values()), changed, is_copy=name in COPIES)
        return result

    def record(
        self, step: Value, made: list[Tensor], changed: list[Tensor], is_copy: bool = False
    ) -> None:
        """Keep the results of one operator or kernel, of which it wrote `changed` in place."""
        for slot, values in enumerate(made):
            if step.is_blank and is_plain(values):
                values.fill_(FILLER)
            if is_copy and step.inputs and is_unchanged(step.inputs[0].values, values):
                value = step.inputs[0]
            else:
                constants = step.constants | ({"result": slot} if slot else {})
                value = self._new(values, replace(step, constants=constants))
            if any(values is one for one in changed):
                if (old := self._placed(values)[0]) and not (
                    step.inputs and value is step.inputs[0]
                ):
                    value.in_place = old, step
                self._writes.setdefault(_memory(values), []).append((value, step))
            self._place(values, value)

    def arrives(self, values: Tensor, source: str) -> None:
        """A tensor that other code has made, such as a submodule's output."""
        old = self._placed(values)[0]
        self._place(values, self._new(values, source=source, in_place=old and old.in_place))

    def value_of(self, values: Tensor) -> Value:
        """What made a tensor's present contents, which a write through a view may have changed."""
        memory = _memory(values)
        old, seen = self._placed(values)
        if old and (memory in self.weights or is_unchanged(old.values, values)):
            return old
        if old is None:
            new = self._new(values, source=self.sources.get(memory, OUTSIDE))
        elif writes := self._writes.get(memory, [])[seen:]:
            inputs, last = [old, *(value for value, _ in writes)], writes[-1][1]
            new = self._new(values, operation=last.operation, site=last.site, inputs=inputs)
            new.constants, new.is_view = {"writes through a view": True}, True
            new.in_place = old, last
        else:
            new = self._new(values, operation=UNSEEN, is_opaque=True, overwrites=old.number)
        self._place(values, new)
        return new

    def _touches_ours(self, name: str, read: list[Tensor], changed: list[Tensor]) -> bool:
        """Other code counts where it overwrites our values, or adds our gradient to another."""
        sums = name in ("add", "add_") and torch._C._current_autograd_node() is not None
        return any(is_plain(x) and _memory(x) in self._views for x in (read if sums else changed))

    def _note_cuts(self, step: Value, read: list[Tensor], differentiates: bool) -> None:
        if step.site.node or step.is_blank or in_function(sys._getframe()):
            return
        for values, value in zip(read, step.inputs, strict=True):
            if values.requires_grad and step.operation == "aten.detach":
                self._detached[value] = step.site.line  # autograd does that too, to save a value
            elif values.requires_grad and not differentiates:
                self.cuts.append(Cut(value, step.operation, step.site.line))
            elif not values.requires_grad and value in self._detached:
                self.cuts.append(Cut(value, "aten.detach", self._detached.pop(value)))

    def _new(self, tensor: Tensor, step: Value | None = None, **facts: Any) -> Value:
        number, is_weight = len(self.values), _memory(tensor) in self.weights
        self._bytes += 0 if is_weight else tensor.numel() * tensor.itemsize
        if self._bytes > MOST_BYTES or number >= MOST_VALUES:
            limits = f"{MOST_BYTES >> 20} MiB or {MOST_VALUES:,} tensors"
            raise MemoryError(f"the call computes more than {limits}; use shorter inputs")
        if self.visit and self.visit[0] == number:
            self.visit[1](tensor)
        kept = as_dense(tensor) if is_weight else as_dense(tensor).to("cpu", copy=True)
        self.values.append(replace(step or Value(kept, 0), values=kept, number=number, **facts))
        return self.values[-1]

    def _placed(self, values: Tensor) -> tuple[Value | None, int]:
        """The tensor's last known value, and how many writes to its memory that includes."""
        return self._views.get(_memory(values), {}).get(_geometry(values), (None, 0))

    def _place(self, values: Tensor, value: Value) -> None:
        seen = len(self._writes.get(_memory(values), []))
        self._views.setdefault(_memory(values), {})[_geometry(values)] = value, seen


def current_site() -> Site:
    line = calling_line(sys._getframe())
    node: Any = torch._C._current_autograd_node()
    if node is None:
        return Site(line)
    forward = line_in("".join(node.metadata.get("traceback_", ())))
    return Site(line or forward, node.name(), forward, isinstance(node, BackwardCFunction))


def is_unchanged(kept: Tensor, values: Tensor) -> bool:
    values = as_dense(values).to(kept.device)
    if kept.shape != values.shape:
        return False
    if kept.dtype == values.dtype and kept.itemsize > 1 and torch.equal(kept, values):
        return True
    return compare(values, kept).equal


def _constants(given: dict[str, Any]) -> dict[str, Any]:
    plain = (key for key, x in given.items() if not any(True for _ in tensors_in(x)))
    return {key: given[key] for key in plain if key not in PLACEMENT | {"generator"}}


def _is_random(func: Any, name: str) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name


def _memory(values: Tensor) -> Any:
    return values.untyped_storage()


def _geometry(values: Tensor) -> Any:
    return values.storage_offset(), values.shape, values.stride(), values.dtype
