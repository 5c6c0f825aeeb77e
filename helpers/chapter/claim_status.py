"""A claim's status, and its value in words. The command line uses these too, so they stay light.

A run stores only whether the condition was met. The release that fixed a bug is often learnt
later, so the two statuses that rest on it are worked out each time that a claim is read.
"""

import re
from collections.abc import Mapping
from typing import Any

from packaging.version import InvalidVersion, Version

MEASURED = ("held", "not reproduced", "not run", "failed")
STATUSES = ("held", "mended", "not mended", "not reproduced", "not run", "failed")
NEWS = ("not mended", "not reproduced", "failed")
ONCE_MENDED = {"held": "not mended", "not reproduced": "mended"}

GAP = re.compile(r"\{([^{}]*)\}")


def status_of(claim: Mapping[str, Any]) -> str:
    """Return the status. From `mended_in` on, a miss is `mended`, and a hit is `not mended`."""
    status: str = claim["status"]
    mend, installed = release(claim.get("mended_in")), release(claim.get("version"))
    return ONCE_MENDED.get(status, status) if mend and installed and installed >= mend else status


def mend_of(claim: Mapping[str, Any]) -> str:
    """Return the release with the fix, such as "transformers 5.23.0", or "" if none is known."""
    return f"{claim['depends_on']} {claim['mended_in']}" if claim.get("mended_in") else ""


def check_mend(id: str, depends_on: str | None, mended_in: str | None) -> None:
    """Refuse a `mended_in` that could never be compared with an installed version."""
    if mended_in is None:
        return
    if not depends_on or depends_on == "card":
        raise ValueError(f"claim {id} has mended_in, so its depends_on must name the library")
    if release(mended_in) is None:
        raise ValueError(f'claim {id}: mended_in is a version such as "5.23.0", not {mended_in!r}')


def release(text: object) -> Version | None:
    """Return the version that `text` spells, or None."""
    try:
        return Version(text) if isinstance(text, str) else None
    except InvalidVersion:
        return None


def worded(value: Any) -> str:
    """Return the value for a reader: three significant digits, and "yes" or "no" for a bool."""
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
    """Return the value with its unit. A unit with gaps, such as "{0} of {1}", is a phrase."""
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
