"""A claim's value, as a notebook stores it and as a page words it."""

import math
import re
from collections.abc import Mapping
from typing import Any

GAP = re.compile(r"\{([^{}]*)\}")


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


def has_nan(value: Any) -> bool:
    """Return whether there is a NaN anywhere in a value. `plain` would turn it into text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(has_nan, value))
    return isinstance(value, float) and math.isnan(value)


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


def measured(stored: Mapping[str, Any]) -> str:
    """The value with its unit. A unit with gaps, such as "{0} before, {1} after", is a phrase."""
    value, unit = stored["value"], stored["unit"]
    if not GAP.search(unit):
        joint = "" if unit[:1] in ("%", "×") else " "
        return f"{worded(value)}{joint}{unit}".strip().removesuffix(".")
    parts = dict(enumerate(value)) if isinstance(value, list) else value
    parts = {str(key): part for key, part in parts.items()} if isinstance(parts, dict) else {}
    parts[""] = value
    if not set(GAP.findall(unit)) <= parts.keys():  # a miss may have another form
        return worded(value)
    return GAP.sub(lambda gap: _listed(parts[gap[1]]), unit)


def _listed(value: Any) -> str:
    if isinstance(value, list) and len(value) > 1 and not isinstance(value[0], list):
        return f"{worded(value[:-1])} and {worded(value[-1])}"
    return worded(value)
