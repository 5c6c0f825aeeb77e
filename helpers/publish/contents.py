"""What `book/_toc.yml` says of the cases: their order, their groups and their short titles."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from typing import Any, NamedTuple

import yaml


class Entry(NamedTuple):
    """A file or glob, with the caption of its part and its short title. Either may be empty."""

    pattern: str
    group: str
    short_title: str


def entries_of(contents: bytes, cases: Iterable[str]) -> dict[str, Entry]:
    """The entry of each of these cases that the contents list, in the contents' order."""
    cases, found = list(cases), dict[str, Entry]()
    for entry in _entries(yaml.safe_load(contents), group=""):
        for case in cases:
            if f"chapters/{case}" == entry.pattern or fnmatch(f"chapters/{case}", entry.pattern):
                found.setdefault(case, entry)
    return found


def _entries(node: Any, group: str) -> Iterator[Entry]:
    if isinstance(node, dict):
        group, title = str(node.get("caption") or group), str(node.get("title") or "")
        for key in ("file", "glob"):
            if key in node:
                yield Entry(str(node[key]).removesuffix(".ipynb"), group, title)
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _entries(child, group)
