"""The releases of a package that pip lists, or that it last listed if it now lists none."""

from packaging.version import Version

from helpers.checks.releases import asking_pip
from helpers.checks.releases.storage import cache_folder, recall, remember
from helpers.errors import InputError


def published(name: str) -> tuple[list[Version], bool]:
    """The versions, oldest first, and whether pip listed them just now."""
    file = cache_folder() / "lists" / f"{name}.json"
    try:
        versions = asking_pip.listed_versions(name)
    except asking_pip.NotInstallable as error:
        try:
            return [Version(text) for text in recall(file)], False
        except (TypeError, ValueError):
            raise InputError(f"pip lists no release of {name}: {error}") from None
    remember(file, [str(version) for version in versions])
    return versions, True
