"""A claim's status: what its run measured, read with what is known of the library's releases.

A run stores only whether the condition was met. The release that mended a fault is often learnt
later, so the two statuses that rest on it are worked out each time that a claim is read.
"""

from collections.abc import Mapping
from typing import Any

from packaging.version import InvalidVersion, Version

MEASURED = ("held", "not reproduced", "not run", "failed")
STATUSES = ("held", "mended", "not mended", "not reproduced", "not run", "failed")
NEWS = ("not mended", "not reproduced", "failed")
ONCE_MENDED = {"held": "not mended", "not reproduced": "mended"}


def status_of(claim: Mapping[str, Any]) -> str:
    """From the mending release on, a miss is `mended`, and a fault that shows is `not mended`."""
    status: str = claim["status"]
    mend, installed = release(claim.get("mended_in")), release(claim.get("version"))
    return ONCE_MENDED.get(status, status) if mend and installed and installed >= mend else status


def mend_of(claim: Mapping[str, Any]) -> str:
    """Such as "transformers 5.23.0". Empty if no mend is known."""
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
    """The version that `text` spells, or None."""
    try:
        return Version(text) if isinstance(text, str) else None
    except InvalidVersion:
        return None
