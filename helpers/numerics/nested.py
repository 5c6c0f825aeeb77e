"""Reach the tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def tensors_in(result: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a nested result, with the indexing that reaches it."""
    if isinstance(result, Tensor):
        yield path, result
    for _, step, part in _parts(result):
        yield from tensors_in(part, path + step)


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
