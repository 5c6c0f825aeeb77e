"""All that a model keeps between calls, so that the runs which measure it leave no mark."""

import logging
import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from helpers.numerics.comparison import compare
from helpers.numerics.conversion import is_plain
from helpers.numerics.model_run import State, overwrite
from helpers.numerics.nested import attributes_of

DEEPEST = 8  # a cache holds caches, which hold lists of layers, which hold lists of tensors
EVERY_MODULE_HAS = frozenset(vars(nn.Module()))


class DeepState(State):
    """Also what lies inside attributes and arguments, and Python's and NumPy's random states.

    The arguments count since not every cache can be copied: one with gradients cannot.
    """

    def __init__(self, model: nn.Module, arguments: Iterable[Any]) -> None:
        super().__init__(model)
        self._arguments = [value for value in arguments if not isinstance(value, Tensor)]
        self._undo: list[Callable[[], Any]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
        ]
        seen = {id(values) for values in (*model.parameters(), *model.buffers())}
        level = self._arguments + [
            value
            for module in model.modules()
            for name, value in vars(module).items()
            if name not in EVERY_MODULE_HAS
        ]
        for _ in range(DEEPEST):
            new = {id(value): value for value in level if id(value) not in seen}
            seen.update(new)
            level = [part for value in new.values() for part in self._keep(value)]

    def taken_again(self, model: nn.Module) -> State:
        return DeepState(model, self._arguments)

    def restore(self) -> None:
        super().restore()
        for undo in self._undo:
            undo()

    def _keep(self, value: Any) -> Iterable[Any]:
        """Note how to put a value back, and give the values that it holds."""
        if isinstance(value, Tensor):
            if is_plain(value):
                self._undo.append(partial(_reset, value, value.detach().to("cpu", copy=True)))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._undo.append(partial(setattr, bits, "state", bits.state))
        elif isinstance(value, dict | list | set | deque):
            contents = dict(value) if isinstance(value, dict) else list(value)
            self._undo.append(partial(_refill, value, contents))
            return _parts_of(contents)
        elif isinstance(value, tuple):
            return value
        elif not (callable(value) or isinstance(value, ModuleType | logging.Logger)):
            table = getattr(value, "__dict__", {})
            slots = {name: part for name, part in attributes_of(value).items() if name not in table}
            self._undo += [partial(_rebind, value, name, part) for name, part in slots.items()]
            return [table, *slots.values()] if hasattr(value, "__dict__") else slots.values()
        return ()


def _parts_of(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _rebind(owner: Any, name: str, value: Any) -> None:
    if getattr(owner, name, None) is not value:
        object.__setattr__(owner, name, value)


def _reset(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape and not compare(tensor, values).same_bits:
        overwrite(tensor, values)


def _refill(container: Any, contents: Any) -> None:
    """One that has not changed is left alone, as it may be read-only."""
    if list(map(id, _parts_of(container))) != list(map(id, _parts_of(contents))):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)
