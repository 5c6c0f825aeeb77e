"""Read `book/_toc.yml`, and add cases to it without losing its comments or layout."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from helpers.runtime.errors import InputError

NEW_GROUP = b"More cases"
OPEN_GROUPS = (NEW_GROUP, b"Investigations")  # captions that suit a case on any subject


class Entry(NamedTuple):
    """A file or glob, with the caption of its part and its short title. Either may be empty."""

    pattern: str
    group: str
    short_title: str


def entries_of(contents: bytes, cases: Iterable[str]) -> dict[str, Entry]:
    """Return the entry of each of these cases that the contents list, in the contents' order."""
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
    if isinstance(node, list):
        for child in node:
            yield from _entries(child, group)


def with_cases(toc: Path, cases: Iterable[str]) -> bytes:
    """Return the table of contents, with each case that it lacks. The rest keeps its bytes."""
    data, cases = toc.read_bytes(), list(cases)
    try:
        listed = entries_of(data, cases)
        if missing := [case for case in cases if case not in listed]:
            data = _with_entries(data, missing)
            listed = entries_of(data, cases)
    except yaml.YAMLError as error:
        raise InputError(f"{toc}: malformed YAML: {' '.join(str(error).split())}") from error
    if missing := [case for case in cases if case not in listed]:
        raise InputError(f"{toc}: add `- file: chapters/{missing[0]}` where the chapter belongs")
    return data


def _with_entries(data: bytes, cases: list[str]) -> bytes:
    """Add to the group that takes any case, which is made if need be, or else to the plain list."""
    chapters = _items(data, rb"file: +[\"']?chapters/")
    if not chapters:
        return data
    groups = [
        (group, inside[-1])
        for group in _items(data, rb"caption: +[\"']?(?P<caption>[\w ]*\w)?")
        if (inside := [one for one in chapters if group.start() < one.start() < group.end()])
    ]
    open_ends = [last for group, last in groups if group["caption"] in OPEN_GROUPS]
    if open_ends or not groups:
        after, lines = (open_ends or chapters)[-1], []
        dash = after["dash"]
    else:
        after = groups[-1][0]
        margin = b" " * len(after["dash"])
        lines = [after["dash"] + b"caption: " + NEW_GROUP, margin + b"chapters:"]
        dash = margin + b"  - "
    lines += [dash + f"file: chapters/{case}".encode() for case in cases]
    newline = b"\r\n" if b"\r\n" in data else b"\n"
    return data[: after.end()] + b"".join(newline + line for line in lines) + data[after.end() :]


def _items(data: bytes, opening: bytes) -> list[re.Match[bytes]]:
    """Return each item of a YAML list that opens so, with the lines that are indented under it."""
    first_line = rb"(?m)^(?P<dash>(?P<indent> *)- +)" + opening + rb"[^\r\n]*"
    deeper_line = rb"(?:\r?\n *(?:#[^\r\n]*)?)*\r?\n(?P=indent) +[^\s#][^\r\n]*"
    return list(re.finditer(first_line + rb"(?:" + deeper_line + rb")*", data))
