"""Follow each NaN and infinity from operator to operator, back to where it began."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from helpers.numerics import wrappers
from helpers.numerics.nested import tensors_in
from helpers.numerics.report import Report
from helpers.numerics.rounding.watching import Experiment

UNSEEN = "code that is no PyTorch operator, such as a Triton kernel, or memory never written"


@dataclass(frozen=True, repr=False)
class NonFinite(Report):
    """The result of `first_nonfinite`.

    Attributes:
        module: The innermost module that was running. The model itself is "".
        operation: The operator, such as "aten.div", or the input or weight that held it already.
        kind: "NaN" or "infinity".
        backward: Whether it was made while computing that module's gradients.
        asked_for: The infinity was a constant, as in a mask. It is blamed only if nothing else is.
    """

    module: str
    operation: str
    kind: str
    backward: bool = False
    asked_for: bool = False
    _order: int = field(default_factory=count().__next__, compare=False)

    def __str__(self) -> str:
        where = self.module or "the model itself"
        where = f"the backward pass of {where}" if self.backward else where
        return f"first {self.kind}: in {where}, from {self.operation}"


class Origins(Experiment):
    """Remembers, for the memory of each tensor that is not finite, where that began."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        plain = wrappers.plain_names(model)
        self.names = {id(module): plain[name] for name, module in model.named_modules()}
        self.origins: WeakKeyDictionary[Any, NonFinite] = WeakKeyDictionary()
        self.running = [""]
        self.read_out: NonFinite | None = None  # that of the first such number that Python read
        self.history = [(-1, "")]  # from this autograd node on, this module was running

    def enter(self, module: nn.Module, args: Any) -> None:
        self.running.append(self.names.get(id(module), self.running[-1]))
        self.history.append((torch.autograd._get_sequence_nr(), self.running[-1]))

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        for _, values in tensors_in(result):
            self.account_for(values, self.running[-1], UNSEEN)
        self.running.pop()
        self.history.append((torch.autograd._get_sequence_nr(), self.running[-1]))

    def account_for(
        self, values: Tensor, module: str, cause: str, maybe_mask: bool = False
    ) -> None:
        """If the tensor is not finite and nothing explains that yet, this cause does."""
        if (kind := nonfinite_kind(values)) and _memory(values) not in self.origins:
            is_mask = maybe_mask and kind == "infinity" and not _dense(values).isposinf().any()
            self.origins[_memory(values)] = NonFinite(
                module, cause, kind, self._backward(), is_mask
            )

    def origin_of(self, tensors: Iterable[Tensor]) -> NonFinite | None:
        origins = []
        for values in filter(nonfinite_kind, tensors):
            self.account_for(values, self._module(), UNSEEN)
            origins.append(self.origins[_memory(values)])
        return min(origins, key=lambda one: (one.asked_for, one._order), default=None)

    def operate(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = str(func.overloadpacket)
        if func.is_view or "empty" in name:
            return func(*args, **kwargs)
        read = args[1:] if name in ("aten.copy_", "aten.fill_", "aten.zero_") else args
        named = {key: value for key, value in kwargs.items() if key != "out"}
        inherited = self.origin_of(values for _, values in tensors_in((read, named)))
        result = func(*args, **kwargs)
        if isinstance(result, float):  # as from item()
            self.read_out = self.read_out or inherited
        constant = any(isinstance(a, float) and math.isinf(a) for a in (*args, *named.values()))
        for _, values in tensors_in(result):
            if kind := nonfinite_kind(values):
                spoils_a_mask = inherited and inherited.asked_for and kind == "NaN"
                asked_for = constant and kind == "infinity"
                made = NonFinite(self._module(), name, kind, self._backward(), asked_for)
                self.origins[_memory(values)] = made if spoils_a_mask else inherited or made
        return result

    def _backward(self) -> bool:
        return torch._C._current_autograd_node() is not None

    def _module(self) -> str:
        if (node := torch._C._current_autograd_node()) is None or len(self.running) > 1:
            return self.running[-1]
        place = bisect_right(self.history, node._sequence_nr(), key=lambda entry: entry[0])
        return self.history[place - 1][1]


def can_be_nonfinite(values: Tensor) -> bool:
    return (values.is_floating_point() or values.is_complex()) and not values.is_meta


def nonfinite_kind(values: Tensor) -> str | None:
    if not can_be_nonfinite(values):
        return None
    with torch.utils._python_dispatch._disable_current_modes():
        wide = _dense(values)
        return "NaN" if wide.isnan().any() else "infinity" if wide.isinf().any() else None


def _dense(values: Tensor) -> Tensor:
    """The numbers in a tensor, in a layout and a real dtype that every test accepts."""
    values = values.detach()
    values = values._values() if values.is_sparse else values
    values = values if values.layout == torch.strided and not values.is_nested else values.values()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.float() if values.itemsize == 1 else values


def _memory(values: Tensor) -> Any:
    with torch.utils._python_dispatch._disable_current_modes():
        plain = values.layout == torch.strided
        return (values if plain else _dense(values)).untyped_storage()
