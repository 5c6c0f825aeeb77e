"""Run a model again, and record the operators in the own code of one call of one module."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from helpers.numerics import wrappers
from helpers.numerics.divergence.op_graph import (
    OpGraph,
    Value,
    ValueHook,
    is_unchanged,
    triton_launches,
)
from helpers.numerics.divergence.op_search import Recording
from helpers.numerics.nested import leaves, tensors_in
from helpers.numerics.tensors import is_plain
from helpers.numerics.trace.data import MODEL, Call, Slot
from helpers.numerics.trace.record import ModelProgram, Patch, Recorder
from helpers.numerics.trace.store import TensorStore


class Target(NamedTuple):
    """The tensor to explain. With `after_call`, it is an input as the call leaves it."""

    slot: Slot
    after_call: bool = False


def record_call(
    program: ModelProgram,
    store: TensorStore,
    call: Call,
    paired: Collection[Call],
    target: Target | None,
    patch: Patch | None = None,
    hook: ValueHook | None = None,
) -> Recording:
    """Return the graph of a call's own code. A submodule that is not `paired` counts as that."""
    graph = OpGraph(hook)
    _name_storages(graph, program.fn)
    watcher = _CallWatcher(program, store, patch, graph, call, paired, target)
    with ExitStack() as watching, suppress(_StopForward):
        anomaly = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        watching.callback(torch.set_anomaly_enabled, *anomaly)
        watching.enter_context(triton_launches(graph))
        watching.enter_context(graph)
        watcher.run()
    watcher.observer = None  # a cycle, which would keep the graph's tensors on the GPU
    return Recording(graph, watcher.result)


def _name_storages(graph: OpGraph, model: nn.Module) -> None:
    names = wrappers.plain_names(model)
    for name, module in model.named_modules():
        tables = {
            "attribute": vars(module),
            "buffer": module._buffers,
            "weight": module._parameters,
        }
        for kind, table in tables.items():
            for own, values in table.items():
                if isinstance(values, Tensor) and is_plain(values):
                    full = f"{names[name]}.{own}".lstrip(".")
                    graph.sources[values.untyped_storage()] = f"the {kind} {full}"
                    if kind == "weight":
                        graph.weights.add(values.untyped_storage())


class _StopForward(BaseException):
    """Raised to stop the forward pass at the target. No model catches it."""


class _CallWatcher(Recorder):
    """Turns the graph's recording on within one call, and stores no tensor of its own.

    Attributes:
        result: The target's node, once the run has computed it.
    """

    def __init__(
        self,
        program: ModelProgram,
        store: TensorStore,
        patch: Patch | None,
        graph: OpGraph,
        call: Call,
        paired: Collection[Call],
        target: Target | None,
    ) -> None:
        super().__init__(program, store, patch, observer=self._find_weight_gradient)
        self.graph, self.call, self.paired, self.target = graph, call, paired, target
        self.result: Value | None = None

    def enter_call(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        super().enter_call(name, module, args, kwargs)
        if self.open_calls[-1].call == self.call:
            for path, values in (*tensors_in(args), *tensors_in(kwargs)):
                self._add_input(values, f"its input{path}")
        self._switch()

    def leave_call(self, name: str, module: nn.Module, args: Any, result: Any) -> Any:
        was_active, opened = self.graph.active, self.open_calls[-1]
        for path, one in opened.inputs.items():
            self._check(Target(Slot(opened.call, path, True), after_call=True), one.values)
        if opened.call == MODEL:
            for _, path, value in leaves(result):  # a cache's tensors too
                if isinstance(value, Tensor):
                    self._check(Target(Slot(MODEL, path)), value)
        result = super().leave_call(name, module, args, result)
        self._switch()
        if self.graph.active and not was_active:
            for path, values in tensors_in(result):
                self._add_input(values, f"the output{path} of {name}")
        return result

    def keep(self, slot: Slot, values: Tensor) -> Tensor:
        if slot.is_input and slot.call == self.call.in_backward():
            self._add_input(values, f"the gradient of its output{slot.path}")
        self._check(Target(slot), values)
        kept, callee = super().keep(slot, values), slot.call.in_forward()
        is_gradient = slot.call.backward and not slot.is_input
        if is_gradient and callee in self.paired and self.trace.caller[callee] == self.call:
            self._add_input(kept, f"the gradient from {callee.module}")
        return kept

    def _switch(self) -> None:
        """Record if the innermost paired call is ours. Anomaly mode gives each node its line."""
        calls = [
            one.call for one in self.open_calls if one.call == self.call or one.call in self.paired
        ]
        self.graph.active = calls[-1:] == [self.call]
        backward = self.target is not None and self.target.slot.call.backward
        torch.set_anomaly_enabled(self.graph.active and backward, False)

    def _add_input(self, values: Tensor, source: str) -> None:
        with self.graph.bookkeeping():
            self.graph.add_input(values, source)

    def _check(self, place: Target, values: Tensor) -> None:
        if place == self.target:
            with self.graph.bookkeeping():
                self.result = self.graph.value_of(values)
            if not place.slot.call.backward:
                raise _StopForward

    def _find_weight_gradient(self, slot: Slot, values: Tensor) -> None:
        """Look a parameter's gradient up by its values, since autograd may have copied it."""
        if self.result is None and Target(slot) == self.target:
            with self.graph.bookkeeping():
                same = (x for x in reversed(self.graph.values) if is_unchanged(x.tensor, values))
                self.result = next(same, None)
