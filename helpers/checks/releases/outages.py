"""Find the indexes and find-links that pip could not read. It skips them, and exits with 0."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from helpers.checks.releases.pip_settings import CONNECTION, Settings, only, run_pip

NOT_FETCHED = re.compile(r"^ *Could not fetch URL (\S+)(?: \(from \S+\))?: (.*)", re.MULTILINE)
NOT_A_PAGE = re.compile(r"Skipping page (\S+) because (the GET request got Content-Type: \S+)[.;] ")
NOT_TRUSTED = re.compile(r"The repository located at (\S+) is not a trusted or secure host")
TRUE = ("y", "yes", "t", "true", "on", "1")


def outages(log: str, settings: Settings) -> list[str]:
    """Return one line for each source that was down, given the output of `pip -vv`."""
    links = settings.get("find-links", "").split()
    indexes = [] if settings.get("no-index", "").lower() in TRUE else _indexes(settings)
    down = {place: "it does not exist" for place in (*links, *indexes) if _is_missing(place)}
    down |= dict(NOT_A_PAGE.findall(log))
    down |= {host: "it is not HTTPS, nor a trusted-host" for host in NOT_TRUSTED.findall(log)}
    forbidding = set()
    for address, reason in NOT_FETCHED.findall(log):
        index = next(_indexes_of(address, indexes), None)
        if without_credentials(address) in map(without_credentials, links):
            down[address] = _in_short(reason)
        elif index and reason.startswith("403 "):
            forbidding.add(index)
        elif not (index and reason.startswith("404 ")):  # it merely lacks the package
            down[index or address] = _in_short(reason)
    # An index on S3, such as PyTorch's, answers 403 for a package that it lacks. One that refuses
    # the user refuses its front page too.
    down |= {index: "403 Forbidden" for index in forbidding if not _has_front_page(index, settings)}
    return [without_credentials(f"{place} ({reason})") for place, reason in down.items()]


def without_credentials(text: str) -> str:
    """Remove the user, password and query from each URL in a text."""
    return re.sub(r"(?<=://)[^/\s]*@|(?<=[\w/])\?[^\s=]+=[^\s)]*", "", text)


def _indexes(settings: Settings) -> list[str]:
    main = settings.get("index-url", "https://pypi.org/simple")
    return [main, *settings.get("extra-index-url", "").split()]


def _indexes_of(address: str, indexes: list[str]) -> Iterator[str]:
    """Yield each index of which this is a project's page."""
    parent = without_credentials(address).rstrip("/").rpartition("/")[0]
    for index in indexes:
        local = _local_path(index)
        if parent in (without_credentials(index).rstrip("/"), local and local.absolute().as_uri()):
            yield index


def _local_path(place: str) -> Path | None:
    address = urlparse(place)
    if address.scheme == "file":
        return Path(url2pathname(address.path))
    return None if address.scheme else Path(place).expanduser()


def _is_missing(place: str) -> bool:
    path = _local_path(place)
    return path is not None and not path.exists()


def _has_front_page(index: str, settings: Settings) -> bool:
    alone = only(settings, CONNECTION) | {"no-index": "1", "find-links": index.rstrip("/") + "/"}
    return "Fetched page " in run_pip(alone, "index", "versions", "-vv", "pip").stdout


def _in_short(reason: str) -> str:
    """Keep the cause, and drop urllib3's account of its pools and retries."""
    cause = re.search(
        r"too many \d+ error responses|\[Errno -?\d+\] [\w ]+|[Rr]ead timed out", reason
    )
    return cause[0] if cause else reason.removesuffix(" - skipping").partition(" for url")[0][:200]
