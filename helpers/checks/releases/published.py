"""List the releases between two ends. A list that may lack some is never searched."""

from dataclasses import dataclass

from packaging.version import Version

from helpers.checks.releases import asking_pip, disk_space
from helpers.checks.releases.asking_pip import Listing
from helpers.checks.releases.pip_settings import SOURCES, only, user_settings
from helpers.checks.releases.storage import cache_folder, digest, recall, remember
from helpers.runtime.errors import InputError


@dataclass(frozen=True)
class Published:
    ends: tuple[Version, Version]  # as the index spells them
    versions: list[Version]  # oldest first
    yanked: list[Version]
    stale_because: str = ""  # why the list of an earlier search was used, if it was


def published(name: str, first: Version, last: Version) -> Published:
    """Return pip's list if it is complete and has both ends, or else the last such list."""
    settings = user_settings()
    sources = digest(only(settings, SOURCES))
    now = asking_pip.listing(name, settings)
    ends = _ends(now, first, last)
    if ends and not now.outages:
        _remember(name, now, sources)
        return Published(ends, now.versions, now.yanked)

    if now.outages:
        problem = f"pip could not read {', '.join(now.outages)}"
    elif not now.versions:
        problem = f"pip lists no release of {name}"
    else:
        absent = last if _listed_as(first, now) else first
        older = [version for version in now.versions if version < absent]
        newer = [version for version in now.versions if version > absent]
        nearest = ", ".join(map(str, older[-2:] + newer[:2]))
        problem = f"pip finds no release {absent} of {name}; the nearest are {nearest}"

    earlier, its_sources = _recall(name)
    # A list from other sources serves a user who has gone offline. It cannot stand in for one
    # source among several, as it may never have covered that one.
    covers = its_sources == sources or not (now.outages and now.versions)
    if covers and (ends := _ends(earlier, first, last)):
        versions = sorted({*earlier.versions, *now.versions})
        return Published(ends, versions, earlier.yanked, problem)
    if now.outages:
        problem += (
            f", so its list of {name} may lack releases. Retry, or take that source out of pip's "
            "settings"
        )
    raise InputError(problem)


def _ends(listing: Listing, first: Version, last: Version) -> tuple[Version, Version] | None:
    a, b = _listed_as(first, listing), _listed_as(last, listing)
    return (a, b) if a and b else None


def _listed_as(end: Version, listing: Listing) -> Version | None:
    """Return 4.48.0 for 4.48, and 2.5.0+cpu for 2.5.0 where the index has only local versions."""
    known = [*listing.versions, *listing.yanked]
    if end in known:
        return known[known.index(end)]
    return max((version for version in known if Version(version.public) == end), default=None)


def _remember(name: str, listing: Listing, sources: str) -> None:
    versions, yanked = list(map(str, listing.versions)), list(map(str, listing.yanked))
    kept = {"sources": sources, "versions": versions, "yanked": yanked}
    with disk_space.naming(cache_folder()):
        remember(cache_folder() / "lists" / f"{name}.json", kept)


def _recall(name: str) -> tuple[Listing, str | None]:
    kept = recall(cache_folder() / "lists" / f"{name}.json")
    try:
        versions, yanked = list(map(Version, kept["versions"])), list(map(Version, kept["yanked"]))
        return Listing(versions, yanked, []), kept["sources"]
    except (KeyError, TypeError, ValueError):
        return Listing([], [], []), None
