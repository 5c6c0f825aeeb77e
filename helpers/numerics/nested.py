"""The one walker over nested values: tuples, lists, mappings, dataclasses and other objects."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from logging import Logger
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

NUMBER = bool | int | float | complex | np.number | np.bool_
ARRAYS = (Tensor, np.ndarray)
DEEPEST_OBJECT = 32  # only there to end the recursion in a long chain of objects


class Leaf(NamedTuple):
    """An innermost part of a result. `keys` reach it, and `path` spells them as Python does."""

    keys: tuple[Any, ...]
    path: str
    value: Any


def children(value: Any, objects: bool = False) -> list[tuple[Any, str, Any]]:
    """Return the key, its spelling in a path, and the value of each direct part.

    Args:
        objects: Whether to enter any other object too, such as a KV cache, by its attributes.
            Functions, modules and loggers are never entered.
    """
    if isinstance(value, Mapping | tuple | list) or (objects and isinstance(value, deque)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [(key, f"[{key!r}]", part) for key, part in items]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, f".{name}", getattr(value, name, None)) for name in names]
    if objects and not is_opaque(value):
        return [(name, f".{name}", part) for name, part in attributes_of(value).items()]
    return []


def is_opaque(value: Any) -> bool:
    """Return whether a value is code or a logger, whose attributes are no part of any result."""
    return callable(value) or isinstance(value, ModuleType | Logger)


def tensors_in(result: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor that `map_tensors` can replace, with its path. Use `leaves` to compare."""
    if isinstance(result, Tensor):
        yield path, result
    for _, step, part in children(result):
        yield from tensors_in(part, path + step)


def leaves(
    result: Any, keys: tuple[Any, ...] = (), path: str = "", kept: tuple[type, ...] = ARRAYS
) -> Iterator[Leaf]:
    """Yield every part but None: numbers, text, and what an object holds of the `kept` types."""
    if is_numeric(result):
        yield Leaf(keys, path, result)
    elif isinstance(result, Mapping | tuple | list) or dataclasses.is_dataclass(result):
        for key, step, part in children(result):
            yield from leaves(part, (*keys, key), path + step, kept)
    elif result is not None:
        itself = Leaf(keys, path, result)
        yield from _kept_by(itself, kept, DEEPEST_OBJECT, set()) or [itself]


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's instance attributes, those in `__slots__` too."""
    attributes: dict[str, Any] = {}
    with suppress(AttributeError):  # past any `__getattr__`, which may load something lazily
        attributes.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, member in vars(kind).items():
                if isinstance(member, MemberDescriptorType):
                    with suppress(AttributeError):  # the slot is empty
                        attributes[name] = member.__get__(value)
    return attributes


def is_numeric(value: Any) -> bool:
    """Return whether it is a tensor, an array of numbers, a number, or a list of numbers."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, NUMBER) for item in value)
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | NUMBER)


def map_tensors(change: Callable[[str, Tensor], Tensor], result: Any, path: str = "") -> Any:
    """Return the result with `change(path, tensor)` for each tensor, and keep the original."""
    if isinstance(result, Tensor):
        return change(path, result)
    changed = {
        key: new
        for key, step, part in children(result)
        if (new := map_tensors(change, part, path + step)) is not part
    }
    if not changed:
        return result
    if isinstance(result, tuple):
        parts = [changed.get(index, part) for index, part in enumerate(result)]
        return getattr(result, "_make", type(result))(parts)
    twin: Any = copy.copy(result)
    for key, new in changed.items():
        if isinstance(result, Mapping | list):
            twin[key] = new
        else:
            object.__setattr__(twin, key, new)
    return twin


def _kept_by(owner: Leaf, kept: tuple[type, ...], depth: int, closed: set[int]) -> list[Leaf]:
    """Return the values of the `kept` types in an object.

    `closed` has the objects that enclose this one, and those that are known to hold nothing.
    """
    value = owner.value
    if isinstance(value, kept):
        return [owner]
    if not depth or id(value) in closed:
        return []
    closed.add(id(value))
    found = []
    for key, step, part in children(value, objects=True):
        found += _kept_by(
            Leaf((*owner.keys, key), owner.path + step, part), kept, depth - 1, closed
        )
    if found:
        closed.remove(id(value))
    return found
