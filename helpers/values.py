"""A claim's value, as a notebook stores it and as a page words it."""

import math
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """The value as strict JSON. NaN and the infinities become text, and sets sorted lists."""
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


def worded(value: Any) -> str:
    """The value for a reader: three significant digits, and "yes" or "no" for a truth value."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}" if abs(value) >= 10_000 else str(value)
    if isinstance(value, float):
        return worded(round(value)) if 999 <= abs(value) < 1e9 else f"{value:.3g}"
    if isinstance(value, list | tuple):
        parts = [f"[{worded(v)}]" if isinstance(v, list | tuple) else worded(v) for v in value]
        return ", ".join(parts) or "none"
    if isinstance(value, dict):
        return "; ".join(f"{key}: {worded(item)}" for key, item in value.items()) or "none"
    return "none" if value is None else str(value)
