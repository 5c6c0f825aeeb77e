"""Run a model again, and record the operators in the own code of one call of one module."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from helpers.numerics import wrappers
from helpers.numerics.divergence.op_graph import (
    OpGraph,
    Value,
    ValueHook,
    is_unchanged,
    triton_launches,
)
from helpers.numerics.divergence.tracing import MODEL, Call, Patch, Trace
from helpers.numerics.model_run import Run
from helpers.numerics.nested import leaves, tensors_in
from helpers.numerics.tensors import is_plain


class Target(NamedTuple):
    """The tensor that is wrong: one that a call "made", was "given", or "left" of an input."""

    call: Call
    path: str
    kind: str


class _Finished(BaseException):
    """Nothing after the target matters. No model catches this."""


class WatchedCall(Trace):
    """A submodule that is not among `others` counts as the call's own code.

    Attributes:
        flow: What the call computed.
        result: The target, unless the run did not make it.
    """

    def __init__(
        self,
        run: Run,
        call: Call,
        others: Collection[Call],
        target: Target,
        patch: Patch | None = None,
        visit: ValueHook | None = None,
    ) -> None:
        self.call, self.others, self.target = call, others, target
        self.flow = OpGraph(visit)
        self.result: Value | None = None
        self._name_stored(run.model)
        with ExitStack() as self._watching, suppress(_Finished):
            anomaly = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
            self._watching.callback(torch.set_anomaly_enabled, *anomaly)
            self._watching.enter_context(triton_launches(self.flow))
            self._watching.enter_context(self.flow)
            super().__init__(run, patch)
            self._find_gradient_of_weight()
        self.given.clear()
        self.made.clear()

    def _name_stored(self, model: nn.Module) -> None:
        names = wrappers.plain_names(model)
        for name, module in model.named_modules():
            stored = {"attribute": vars(module), "buffer": module._buffers}
            for kind, table in (stored | {"weight": module._parameters}).items():
                for own, values in table.items():
                    if isinstance(values, Tensor) and is_plain(values):
                        full = f"{names[name]}.{own}".lstrip(".")
                        self.flow.sources[values.untyped_storage()] = f"the {kind} {full}"
                        if kind == "weight":
                            self.flow.weights.add(values.untyped_storage())

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        with _disable_current_modes():
            super()._enter(name, module, args, kwargs)
        if self._open[-1][0] == self.call:
            with self.flow.bookkeeping():
                for path, values in (*tensors_in(args), *tensors_in(kwargs)):
                    self.flow.add_input(values, f"its input{path}")
        self._switch()

    def _leave(self, name: str, module: nn.Module, args: Any, result: Any) -> Any:
        was_own, (call, _, inputs) = self.flow.active, self._open[-1]
        for path, given in inputs.items():
            self._meet(Target(call, path, "left"), given.values)
        for _, path, value in leaves(result) if call == MODEL else ():  # a cache's tensors too
            self._meet(Target(call, path, "made"), value if isinstance(value, Tensor) else None)
        with _disable_current_modes():
            result = super()._leave(name, module, args, result)
        self._switch()
        if self.flow.active and not was_own:
            with self.flow.bookkeeping():
                for path, values in tensors_in(result):
                    self.flow.add_input(values, f"the output{path} of {name}")
        return result

    def _switch(self) -> None:
        """Anomaly mode makes autograd keep, with each node, the line that made it."""
        calls = [call for call, *_ in self._open if call == self.call or call in self.others]
        self.flow.active = calls[-1:] == [self.call]
        torch.set_anomaly_enabled(self.flow.active and self.target.call.backward, False)

    def _note_overwritten(self, call: Call, inputs: Any) -> None:
        """The first runs have done that."""

    def _keep_given(self, call: Call, path: str, values: Tensor | None) -> None:
        if call == self.call.going(True) and values is not None:
            with self.flow.bookkeeping():
                self.flow.add_input(values, f"the gradient of its output{path}")
        self._meet(Target(call, path, "given"), values)
        with _disable_current_modes():
            super()._keep_given(call, path, values)

    def _keep_output(self, call: Call, path: str, values: Tensor) -> Tensor:
        self._meet(Target(call, path, "made"), values)
        return super()._keep_output(call, path, values)

    def _keep_gradient(self, call: Call, path: str, values: Tensor) -> Tensor:
        self._meet(Target(call, path, "made"), values)
        with _disable_current_modes():
            kept = super()._keep_gradient(call, path, values)
        if call.going(False) in self.others and self.caller[call.going(False)] == self.call:
            with self.flow.bookkeeping():
                self.flow.add_input(kept, f"the gradient from {call.module}")
        return kept

    def _meet(self, place: Target, values: Tensor | None) -> None:
        if place == self.target and values is not None:
            with self.flow.bookkeeping():
                self.result = self.flow.value_of(values)
            if not place.call.backward:
                raise _Finished

    def _find_gradient_of_weight(self) -> None:
        call, path, kind = self.target
        if self.result is None and kind == "made" and (call, path) not in self.absent:
            with self.flow.bookkeeping():
                wanted, made = self.made[call].get(path), reversed(self.flow.values)
                same = (v for v in made if wanted is not None and is_unchanged(v.tensor, wanted))
                self.result = next(same, None)
