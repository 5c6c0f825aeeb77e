"""Write a script that shows a disagreement, with only the code and the tokens that it needs."""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from helpers.checks.models import paths
from helpers.checks.models.routes import Route

WIDTH = 88


def script_for(build: str, actual: Route, expected: Route | None, allowed: float = 0.0) -> str:
    """A script that fails for as long as the two routes disagree.

    Args:
        build: Code after which there is a `model`.
        expected: None if `actual` raises an error, or gives NaN.
        allowed: How far two logits may differ.
    """
    routes = {"expected": expected, "actual": actual} if expected else {"actual": actual}
    functions = _functions(route.path.__name__ for route in routes.values())
    imports = "import copy\n" * ("copy." in functions) + "import torch"
    contexts, device = "torch.no_grad()", actual.sample.ids.device.type
    if torch.is_autocast_enabled(device):
        contexts += f", torch.autocast({device!r}, {torch.get_autocast_dtype(device)})"
    lines = [build, "model.eval()", f"with {contexts}:"]
    tokens: dict[str, str] = {}
    for name, route in routes.items():
        lines += [f"    {line}" for line in _call(name, route, tokens)]
    if expected:
        close = f"actual, expected[-{actual.rows}:], rtol=0, atol={allowed:.2g}"
        lines.append(f"torch.testing.assert_close({close})")
    else:
        lines.append('assert actual.amax(-1).isfinite().all(), "the logits are not finite"')
    return "\n\n".join([imports, functions, "\n".join(lines)]) + "\n"


def _call(name: str, route: Route, tokens: dict[str, str]) -> list[str]:
    """`tokens` holds what each variable has been set to so far."""
    lines, arguments = [], ["model"]
    for parameter, value in route.arguments().items():
        if isinstance(value, Tensor) and tokens.get(parameter) != (text := _literal(value)):
            tokens[parameter] = text
            lines += f"{parameter} = torch.tensor({text}, device=model.device)".splitlines()
        arguments.append(parameter if isinstance(value, Tensor) else f"{parameter}={value}")
    if route.attention:
        lines.append(f"model.set_attn_implementation({route.attention!r})")
    return [*lines, f"{name} = {route.path.__name__}({', '.join(arguments)})"]


def _literal(ids: Tensor) -> str:
    return textwrap.fill(str(ids.tolist()), WIDTH, subsequent_indent="    ")


def _functions(names: Iterable[str]) -> str:
    """The source of these paths and of those that they call, without annotations."""
    module = ast.parse(inspect.getsource(paths))
    defined = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    wanted = list(names)
    for name in wanted:
        used = {node.id for node in ast.walk(defined[name]) if isinstance(node, ast.Name)}
        wanted += sorted(used & defined.keys() - set(wanted))
    plain = (_Unannotated().visit(node) for name, node in defined.items() if name in wanted)
    return "\n\n".join(ast.unparse(ast.fix_missing_locations(node)) for node in plain)


class _Unannotated(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: Any) -> ast.Assign:
        return ast.Assign([node.target], node.value)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)
