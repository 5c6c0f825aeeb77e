"""A notebook's parameters: their defaults, and values from the command line."""

import ast
import hmac
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from nbformat import NotebookNode

from helpers.publish.notebooks import python_of, tags
from helpers.publish.project import Project
from helpers.publish.records.runs import Run
from helpers.publish.run.credentials import MASK, Credentials, credentials_in, is_credential
from helpers.runtime.errors import InputError
from helpers.runtime.files import atomic_file

KEY_FILE = ".parameter-key"  # in the folder of generated files, which is never committed
TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list like [1, 2]",
}


def defaults(case: str, notebook: NotebookNode) -> dict[str, Any]:
    """Return the names that the `parameters` cell assigns. A default that is no literal is None."""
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
    texts: Mapping[str, str], known: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Return, for each case, the values that it has a parameter for and that change a default."""
    names = sorted({name for case in known.values() for name in case})
    for name in texts:
        if name not in names:
            choice = f"the parameters are {', '.join(names)}" if names else "there are none"
            raise InputError(f"unknown parameter {name!r} for {', '.join(known)}; {choice}")
    return {
        case: {
            name: value
            for name, text in texts.items()
            if name in own and (value := _typed(name, text, own[name])) != own[name]
        }
        for case, own in known.items()
    }


def credentials_among(parameters: Mapping[str, Any]) -> set[str]:
    """Return the credentials that were given as parameters, or inside them."""
    texts = ((name, text) for name, value in parameters.items() for text in _texts(value))
    return {found for name, text in texts for found in credentials_in({name: text})}


def redacted(parameters: Mapping[str, Any], credentials: Credentials) -> dict[str, Any]:
    """Return each parameter that holds a credential, as a record may show it."""
    shown = {}
    for name, value in parameters.items():
        if any(is_credential(name, text) for text in _texts(value)):
            shown[name] = MASK
        elif credentials.masked(str(value)) != str(value):
            shown[name] = credentials.masked(str(value))
    return shown


def signatures(project: Project, parameters: Mapping[str, Any]) -> dict[str, str]:
    """Return an HMAC of each value. Its key stays on this machine, so no guess can be checked."""
    if not parameters:
        return {}
    path = project.output / KEY_FILE
    if not path.exists():
        project.output.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(os.urandom(32))
    key = path.read_bytes()
    return {
        name: hmac.digest(key, ascii([name, value]).encode(), "sha256").hex()
        for name, value in parameters.items()
    }


def had_parameters(run: Run, project: Project, parameters: Mapping[str, Any]) -> bool:
    """Return whether a run had these parameters, those that it hides included."""
    hidden, shown = run.facts.get("hidden_parameters", {}), run.facts.parameters
    signed = signatures(project, {n: v for n, v in parameters.items() if n in hidden})
    return bool(shown | hidden == dict(parameters) | signed)


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) for item in items if not isinstance(item, bool | None)]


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
