"""A claim's sentence, unit and `mended_in` are wording. They change with no new measurement."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from helpers.publish.staleness.syntax import dotted

FIELDS = ("sentence", "unit", "mended_in")


def claim_calls(statements: Iterable[ast.AST], names: Collection[str]) -> Iterator[ast.Call]:
    """The calls of `claim`, which goes by any of these names."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Call) and (dotted(node.func) or "").rpartition(".")[2] in names:
            yield node


def remove_wording(call: ast.Call, recomputed: bool) -> None:
    """Take the wording out of a call.

    Unless it is `recomputed` at each build, only its fixed text can be replaced, and the
    expressions between stay.
    """
    left = [_argument(call, field) for field in FIELDS]
    call.args = [*call.args[:1], *call.args[2:]]
    call.keywords = [keyword for keyword in call.keywords if keyword.arg not in FIELDS]
    for field, node in zip(FIELDS, left, strict=True):
        if not recomputed and (gaps := [p for p in _parts(node) if not isinstance(p, str)]):
            call.keywords.append(ast.keyword(field, ast.List(gaps, ast.Load())))


def reworded(claim: dict[str, Any], old: ast.Call, new: ast.Call) -> dict[str, Any] | None:
    """The claim as the new call would have worded it. None if the old call did not make it."""
    changes = {}
    for field in ("id", *FIELDS):
        then, now = (_parts(_argument(call, field)) for call in (old, new))
        pattern = "".join(re.escape(p) if isinstance(p, str) else "(.*?)" for p in then)
        if not (match := re.fullmatch(pattern, claim.get(field) or "", re.DOTALL)):
            return None
        gaps = iter(match.groups())
        changes[field] = "".join(p if isinstance(p, str) else next(gaps) for p in now)
    return claim | changes | {"mended_in": changes["mended_in"] or None}


def _argument(call: ast.Call, field: str) -> ast.expr | None:
    place = {"id": 0, "sentence": 1}.get(field, len(call.args))
    named = (keyword.value for keyword in call.keywords if keyword.arg == field)
    return call.args[place] if place < len(call.args) else next(named, None)


def _parts(node: ast.expr | None) -> list[Any]:
    """Fixed text, and the expressions that fill the gaps in it."""
    match node:
        case None | ast.Constant(None):
            return []
        case ast.Constant(str(text)):
            return [text]
        case ast.JoinedStr(values):
            return [part for value in values for part in _parts(value)]
    return [node]
