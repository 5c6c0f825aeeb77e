"""Reach the tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

NUMBER = bool | int | float | complex | np.number | np.bool_
DEEPEST_OBJECT = 4  # a cache holds layers, which hold tensors


class Leaf(NamedTuple):
    """An innermost part of a result. `keys` reach it, and `path` spells them as Python does."""

    keys: tuple[Any, ...]
    path: str
    value: Any


def tensors_in(result: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a nested result, with the indexing that reaches it."""
    if isinstance(result, Tensor):
        yield path, result
    for _, step, part in _parts(result):
        yield from tensors_in(part, path + step)


def leaves(result: Any, keys: tuple[Any, ...] = (), path: str = "") -> Iterator[Leaf]:
    """Every part that is not None: numbers, text, and the arrays that an object keeps."""
    if is_numeric(result):
        yield Leaf(keys, path, result)
    elif isinstance(result, Mapping | tuple | list) or dataclasses.is_dataclass(result):
        for key, step, part in _parts(result):
            yield from leaves(part, (*keys, key), path + step)
    elif result is not None:
        itself = Leaf(keys, path, result)
        yield from list(_arrays_kept(itself, DEEPEST_OBJECT)) or [itself]


def is_numeric(value: Any) -> bool:
    """A tensor, an array of numbers, a number, or a list of numbers."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, NUMBER) for item in value)
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | NUMBER)


def map_tensors(change: Callable[[str, Tensor], Tensor], result: Any, path: str = "") -> Any:
    """The result with `change(path, tensor)` for each tensor. The original is left as it is."""
    if isinstance(result, Tensor):
        return change(path, result)
    changed = {
        key: new
        for key, step, part in _parts(result)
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


def _parts(result: Any) -> list[tuple[Any, str, Any]]:
    """The key, its spelling in a path, and the value of each direct part."""
    if isinstance(result, Mapping | tuple | list):
        items = result.items() if isinstance(result, Mapping) else enumerate(result)
        return [(key, f"[{key!r}]", part) for key, part in items]
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        names = [field.name for field in dataclasses.fields(result)]
        return [(name, f".{name}", getattr(result, name, None)) for name in names]
    return []


def _arrays_kept(owner: Leaf, depth: int) -> Iterator[Leaf]:
    """The arrays among a plain object's attributes. Modules and functions are not entered."""
    if isinstance(owner.value, Tensor | np.ndarray):
        yield owner
    elif depth and not callable(owner.value):
        attributes = getattr(owner.value, "__dict__", {}).items()
        for key, step, part in _parts(owner.value) or [(k, f".{k}", v) for k, v in attributes]:
            yield from _arrays_kept(Leaf((*owner.keys, key), owner.path + step, part), depth - 1)
