"""Lists of module names in a config. Each writer reads its own by a different rule."""

import fnmatch
import re
from collections.abc import Iterator
from typing import Any

WHOLE_PARTS_SINCE = (5, 21)


class Names:
    """ModelOpt's rule: names, shell wildcards and `re:` patterns.

    A name also covers the modules under it, and the last part of a name stands for the whole.
    """

    def __init__(self, patterns: Any) -> None:
        patterns = _listed(patterns)
        self.regexes = [re.compile(p[3:]) for p in patterns if p.startswith("re:")]
        self.exact = {p.removeprefix("model.") for p in patterns}
        globs = [p for p in patterns if set(p) & set("*?[") and not p.startswith("re:")]
        self.globs = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")

    def __contains__(self, name: str) -> bool:
        return (
            any(part in self.exact or self.globs.match(part) for part in lineage(name))
            or name.rpartition(".")[2] in self.exact
            or any(regex.match(name) for regex in self.regexes)
        )


class WholeNames:
    """compressed-tensors' rule: a whole name, or a `re:` pattern that matches a name's start."""

    def __init__(self, patterns: Any) -> None:
        self.exact = set(_listed(patterns))
        self.regexes = {p: re.compile(p[3:]) for p in sorted(self.exact) if p.startswith("re:")}

    def best(self, name: str) -> str | None:
        """The entry that decides: the name itself, or else the first pattern in sorted order."""
        if name in self.exact:
            return name
        return next((p for p, regex in self.regexes.items() if regex.match(name)), None)

    def __contains__(self, name: str) -> bool:
        return self.best(name) is not None


class StartsOrEnds:
    """transformers' rule: a regular expression that matches a name's start, or its literal end.

    From release 5.21, the start that matches must stop at a dot or at the name's end.
    """

    def __init__(self, patterns: Any, release: Any = None) -> None:
        self.ends = tuple(_listed(patterns))
        starts = [re.compile(pattern) for pattern in self.ends]
        if not any(start.groups or start.flags != re.UNICODE for start in starts):
            starts = [re.compile("|".join(self.ends) or "(?!)")]  # lists run to thousands of names
        if tuple(map(int, re.findall(r"\d+", str(release))[:2])) >= WHOLE_PARTS_SINCE:
            starts = [re.compile(rf"(?:{one.pattern})(?:(?<=\.)|(?![^.]))") for one in starts]
        self.starts = starts

    def __contains__(self, name: str) -> bool:
        return name.endswith(self.ends) or any(start.match(name) for start in self.starts)


def lineage(name: str) -> Iterator[str]:
    """The name and then its parents', each with and without the usual "model." in front."""
    name = name.removeprefix("model.")
    while name:
        yield name
        yield f"model.{name}"
        name = name.rpartition(".")[0]


def respellings(name: str) -> list[str]:
    """What a module of a multimodal model may be called once it is loaded.

    transformers moves the parts of such a model about, and a config may use either layout's names.
    """
    inner = re.sub(r"^(model\.|language_model\.)+", "", name)
    prefixes = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")
    return [prefix + inner for prefix in prefixes]


def _listed(patterns: Any) -> list[str]:
    patterns = [patterns] if isinstance(patterns, str) else list(patterns or [])
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("a list of modules holds something that is not a name")
    return patterns
