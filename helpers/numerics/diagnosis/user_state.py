"""Undo what `diagnose`'s made-up inputs do to the state that `run` keeps.

Most of that state is left alone. Rolling back a KV pool, but not the table that indexes it from
somewhere out of reach, would break a correct server.
"""

import math
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from logging import Logger
from operator import setitem
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from helpers.numerics.diagnosis.batched_function import upcast
from helpers.numerics.nested import attributes_of, children
from helpers.numerics.report import noting_failure
from helpers.numerics.snapshot import Snapshot
from helpers.numerics.tensors import as_dense, is_inexact, is_plain, overwrite

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
STATELESS = {type(None), bool, int, str, bytes, *weakref.ProxyTypes}  # a proxy may be dead

Setter = Callable[[Any], None]


class Slot(NamedTuple):
    """A value that `run` can reach, the keys that lead to it, and a way to replace it."""

    keys: tuple[Any, ...]
    value: Any
    replace: Setter | None = None


@contextmanager
def protected(run: Callable[..., Any], notes: list[str], from_nan: bool) -> Iterator[None]:
    """Restore running statistics on exit, and with `from_nan`, each value that became NaN."""
    slots = list(reachable(run))
    modules = [slot.value for slot in slots if isinstance(slot.value, nn.Module)]
    statistics = Snapshot(*(module for module in modules if module.training and module._buffers))
    before = _copy_floats(slots) if from_nan else {}
    try:
        yield
    finally:
        with noting_failure(notes, "restore the running statistics"):
            statistics.restore()
        if from_nan:
            for slot in reachable(run):
                _remove_nan(slot, before.get(id(slot.value), before.get(slot.keys)))


def reachable(run: Callable[..., Any]) -> Iterator[Slot]:
    """Yield what a callable can reach by closures, globals, attributes and containers.

    Unlike a `Snapshot`, this enters functions and classes, since `run` is seldom a module.
    """
    seen: dict[int, Any] = {}
    waiting = deque([Slot((), run)])
    while waiting:
        slot = waiting.popleft()
        if isinstance(slot.value, float):  # one NaN object may sit in several slots
            yield slot
        elif id(slot.value) not in seen:
            seen[id(slot.value)] = slot.value
            yield slot
            for key, value, replace in _held_by(slot.value):
                if type(value) not in STATELESS:
                    waiting.append(Slot((*slot.keys, key), value, replace))


def _held_by(owner: Any) -> Iterator[tuple[Any, Any, Setter | None]]:
    """Yield the key, the value and the setter of each thing that an object refers to directly."""
    if isinstance(owner, Tensor | np.ndarray | ModuleType | Logger):
        return
    if isinstance(owner, dict):
        # `children` calls `owner.items()`, which a lazy mapping overrides to load all it names.
        for key, value in list(dict.items(owner)):
            yield key, value, partial(setitem, owner, key)
    elif isinstance(owner, list | deque | tuple):
        for index, _, value in children(owner, objects=True):
            yield index, value, None if isinstance(owner, tuple) else partial(setitem, owner, index)
    elif isinstance(owner, MethodType):
        yield "self", (owner.__self__, owner.__func__), None
    elif isinstance(owner, partial):
        yield "partial", (owner.func, owner.args, owner.keywords), None
    elif isinstance(owner, FunctionType):
        yield from _used_by(owner)
    elif isinstance(owner, type):
        if not _is_library(sys.modules.get(owner.__module__)):
            for name, value in list(vars(owner).items()):
                wraps = isinstance(value, staticmethod | classmethod)
                yield name, value.__func__ if wraps else value, partial(setattr, owner, name)
        return
    else:
        yield "classes", type(owner).__mro__, None
    for name, value in attributes_of(owner).items():
        yield name, value, partial(object.__setattr__, owner, name)


def _used_by(function: FunctionType) -> Iterator[tuple[Any, Any, Setter | None]]:
    """Yield a function's defaults and closure, and unless it is a library's, its globals."""
    yield "defaults", (function.__defaults__, function.__kwdefaults__), None
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents, partial(setattr, cell, "cell_contents")
    if function.__code__.co_filename.startswith(LIBRARIES):
        return
    names = sorted(_names_in(function.__code__))
    tables = {"": function.__globals__}
    for name in names:
        module = function.__globals__.get(name)
        if isinstance(module, ModuleType) and not _is_library(module):
            tables[name] = vars(module)
    for prefix, table in tables.items():
        for name in filter(table.__contains__, names):
            yield (prefix, name), table[name], partial(setitem, table, name)


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(value) for value in code.co_consts if isinstance(value, CodeType)]
    return set(code.co_names).union(*inner)


def _is_library(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    return (vars(module).get("__file__") or LIBRARIES[0]).startswith(LIBRARIES)


def _copy_floats(slots: list[Slot]) -> dict[Any, float | Tensor]:
    """Return copies by keys, for what is rebound, and by identity, for what is written in place."""
    copies: dict[Any, float | Tensor] = {}
    for slot in slots:
        if isinstance(slot.value, float):
            copies[slot.keys] = slot.value
        elif (values := _numbers(slot.value)) is not None:
            copies[id(slot.value)] = copies[slot.keys] = values.to("cpu", copy=True)
    return copies


def _numbers(value: Any) -> Tensor | None:
    """Return floating-point state as a tensor. That of an array shares its memory."""
    if type(value) is np.ndarray and value.dtype.char in "efdFD" and value.flags.writeable:
        return as_dense(value)
    if isinstance(value, Tensor) and is_plain(value) and is_inexact(value.dtype):
        return value.detach()
    return None


def _remove_nan(slot: Slot, earlier: Any) -> None:
    """Give each new NaN its earlier value. In a new tensor, that is zero."""
    if isinstance(slot.value, float):
        was_a_number = isinstance(earlier, float) and not math.isnan(earlier)
        if math.isnan(slot.value) and was_a_number and slot.replace:
            slot.replace(earlier)
        return
    values = _numbers(slot.value)
    if values is None or not (spoiled := upcast(values).isnan()).any():
        return
    if not isinstance(earlier, Tensor) or earlier.shape != values.shape:
        earlier = torch.zeros_like(values)
    overwrite(values, torch.where(spoiled, upcast(earlier.to(values)), upcast(values)))
