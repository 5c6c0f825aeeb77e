"""A claim's value, as a notebook stores it."""

import math
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """Return the value as strict JSON. NaN and infinity become text, and sets sorted lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value)
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"a value must be numbers, text or lists of them, not {type(value).__name__}")


def has_nan(value: Any) -> bool:
    """Return whether there is a NaN anywhere in a value. `plain` would turn it into text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(has_nan, value))
    return isinstance(value, float) and math.isnan(value)
