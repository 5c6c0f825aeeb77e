"""Work out what each module of one model is called in the other."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

Rename = Callable[[str], str]
ADAPTED = re.compile(r"\.(base_layer|modules_to_save\.\w+)(?=\.[^.]+$)")  # PEFT's inner layers
DEEPEST_PREFIX = 4


def renaming(ours: Collection[str], theirs: Collection[str], names: Mapping[str, str]) -> Rename:
    """Maps a name in model A to its name in model B: by `names`, and then past any prefix.

    A model that is wrapped whole, as by PEFT, has one prefix before all of its names.
    """
    rules = [_rule(old, new, ours, theirs) for old, new in names.items()]

    def by_rule(name: str) -> str:
        found = [(match, new) for old, new in rules if (match := old.match(name))]
        if not found:
            return name
        match, new = max(found, key=lambda rule: rule[0].end())  # the most specific
        stars = iter(match.groups())
        return (re.sub(r"\*", lambda _: next(stars), new) + name[match.end() :]).strip(".")

    renamed = {by_rule(name) for name in ours} - {""}
    drop, add = _prefixes(renamed, set(theirs) - {""})

    def rename(name: str) -> str:
        ruled = by_rule(name)
        if not name or (ruled != name and ruled in theirs):
            return ruled
        return add + ruled.removeprefix(drop)

    return rename


def without_adapter(parameter: str) -> str:
    """A parameter's name as it was before PEFT put its layer inside another."""
    return ADAPTED.sub("", parameter)


def _rule(
    old: str, new: str, ours: Collection[str], theirs: Collection[str]
) -> tuple[re.Pattern[str], str]:
    if not (isinstance(old, str) and isinstance(new, str)) or old.count("*") != new.count("*"):
        raise ValueError(f"names: {old!r} and {new!r} must be text with as many * as each other")

    def fits(pattern: str, among: Collection[str]) -> bool:
        return any(map(_pattern(pattern).match, among))

    if fits(old, ours) and fits(new, theirs):
        return _pattern(old), new
    if fits(new, ours) and fits(old, theirs):  # it was written from B to A
        return _pattern(new), old
    unknown, side = (new, "b") if fits(old, ours) else (old, "a")
    raise ValueError(f"names: model_{side} has no module that matches {unknown!r}")


def _pattern(name: str) -> re.Pattern[str]:
    """Matches the name, or the start of a submodule's. A star stands for any text."""
    return re.compile("(.+?)".join(map(re.escape, name.split("*"))) + r"(?=\.|$)")


def _prefixes(ours: set[str], theirs: set[str]) -> tuple[str, str]:
    """What to drop from A's names, and to add, so that most of them are B's."""

    def starts(names: set[str]) -> list[str]:
        parts = [name.split(".") for name in names]
        depths = range(1, DEEPEST_PREFIX + 1)
        counts = Counter(".".join(p[:n]) + "." for p in parts for n in depths if n < len(p))
        return sorted(start for start, count in counts.items() if 2 * count >= len(names) - 4)

    def matches(change: tuple[str, str]) -> int:
        drop, add = change
        return len({add + name.removeprefix(drop) for name in ours} & theirs)

    options = [(drop, "") for drop in starts(ours)] + [("", add) for add in starts(theirs)]
    best = max(options, key=matches, default=("", ""))
    whole = matches(best) >= 0.8 * min(len(ours), len(theirs))
    return best if whole and matches(best) > matches(("", "")) else ("", "")
