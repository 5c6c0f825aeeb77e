"""A notebook's parameters: their defaults, and values from the command line."""

import ast
import json
import math
from collections.abc import Mapping
from typing import Any

from nbformat import NotebookNode

from helpers.errors import InputError
from helpers.publish.fingerprint import python_of
from helpers.publish.project import tags

TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list like [1, 2]",
}


def defaults(case: str, notebook: NotebookNode) -> dict[str, Any]:
    """The names that the `parameters` cell assigns. A default that is no literal is None."""
    cell = next((cell for cell in notebook.cells if "parameters" in tags(cell)), None)
    try:
        statements = ast.parse(python_of(cell)).body if cell else []
    except SyntaxError as error:
        raise InputError(f"{case}: the parameters cell is not Python: {error.msg}") from error
    found = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                try:
                    found[name] = ast.literal_eval(value) if value else None
                except ValueError:
                    found[name] = None
    return found


def assign(
    given: Mapping[str, str], known: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """For each case, the given values that it has a parameter for and that change its default."""
    names = sorted({name for case in known.values() for name in case})
    for name in given:
        if name not in names:
            choice = f"the parameters are {', '.join(names)}" if names else "there are none"
            raise InputError(f"unknown parameter {name!r} for {', '.join(known)}; {choice}")
    return {
        case: {
            name: value
            for name, text in given.items()
            if name in own and (value := _typed(name, text, own[name])) != own[name]
        }
        for case, own in known.items()
    }


def _typed(name: str, text: str, default: Any) -> Any:
    """Read `text` as the default's type, so that a folder called 2024 stays text."""
    kind: type = list if isinstance(default, tuple) else type(default)
    if kind not in KINDS:
        return text
    try:
        if kind is bool:
            return TRUTHS[text.lower()]
        if kind is list:
            return list(json.loads(text if text.lstrip().startswith("[") else f"[{text}]"))
        if math.isfinite(value := kind(text)):
            return value
    except (KeyError, ValueError, OverflowError):
        pass
    raise InputError(f"parameter {name} must be {KINDS[kind]}, not {text!r}")
