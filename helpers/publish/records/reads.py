"""Which variables, and which parts of them, a notebook's present cells read."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from nbformat import NotebookNode

from helpers.publish.notebooks import (
    presents,
    statements_of,
)
from helpers.publish.records.record_data import Access
from helpers.publish.records.staleness.syntax import (
    COMPREHENSIONS,
    FUNCTIONS,
    Reading,
    Target,
    bound_by,
    imports_in,
    within,
)

UNREAD = "no present cell read it when the run was made; `casebook run` would now keep it"

Mention = tuple[str, Access]


class Read(NamedTuple):
    """A present cell reads a variable. `origin` is the cell that gave it this `entry`."""

    cell: str
    name: str
    accesses: set[Access]
    origin: str
    entry: Mapping[str, Any]

    def missing(self) -> str:
        """Return an expression that the cell reads and a new run would keep, or "" if none."""
        if self.entry.get("left out") == UNREAD:
            return self.name
        parts = [tuple(part) for part in self.entry.get("parts", [[]])]
        lacking = (a for a in sorted(self.accesses) if not any(a[: len(p)] == p for p in parts))
        return next((self.name + "".join(access) for access in lacking), "")


def reads_in(cells: Iterable[tuple[NotebookNode, Mapping[str, Any]]]) -> Iterator[Read]:
    """Yield each read of a measured variable, given the cells in order with the data of each."""
    flow = _Flow()
    latest: dict[str, tuple[str, Any]] = {}
    bound: set[str] = set()  # by present cells, since a measuring cell last set them
    for cell, data in cells:
        latest |= {name: (cell.id, entry) for name, entry in data.items()}
        bound -= data.keys()
        if presents(cell):
            flow.found.clear()
            bound = flow.block(statements_of(cell), bound)
            for name, accesses in sorted(flow.found.items()):
                origin, entry = latest.get(name, ("", None))
                if entry:
                    yield Read(cell.id, name, accesses, origin, entry)


def deleted_by(cell: NotebookNode) -> set[str]:
    """Return the variables that a cell deletes and never reads."""
    statements = statements_of(cell)
    names = [node for node in within(statements) if isinstance(node, ast.Name)]
    deleted = {node.id for node in names if isinstance(node.ctx, ast.Del)}
    return deleted - {name for name, _ in _mentions(statements, set())}


class _Flow:
    """A data-flow analysis: a name is read unless every path to it has set it first."""

    def __init__(self) -> None:
        self.found: dict[str, set[Access]] = defaultdict(set)
        self.deferred: dict[str, set[Mention]] = defaultdict(set)  # what a call of a name reads

    def block(self, statements: Iterable[ast.stmt], bound: set[str]) -> set[str]:
        """Note what the statements read, and return the names that are surely set after them."""
        for statement in statements:
            bound = self._statement(statement, bound)
        return bound

    def _statement(self, statement: ast.stmt, bound: set[str]) -> set[str]:
        match statement:
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                self._read([test], bound)
                bound = bound | bound_by([test])
                return self.block(body, bound) & self.block(orelse, bound)
            case ast.For(target, items, body, orelse):
                self._read([items, target], bound)
                return self.block(body, bound | bound_by([target])) & self.block(orelse, bound)
            case ast.With(managers, body):
                self._read(managers, bound)
                return self.block(body, bound | bound_by(managers))
            case ast.Try(body, handlers, orelse, finalbody):
                after = self.block([*body, *orelse], bound)
                for handler in handlers:
                    self._read([handler.type] if handler.type else [], bound)
                    after = after & self.block(handler.body, bound | {handler.name or ""})
                return after | self.block(finalbody, bound)
            case ast.FunctionDef(args=arguments, decorator_list=[], returns=returns):
                self._read([arguments, returns] if returns else [arguments], bound)
            case ast.Match() | ast.TryStar() | ast.AsyncFor() | ast.AnnAssign(value=None):
                self._read([statement], bound)
                return bound
            case _:
                self._read([statement], bound)
        functions = [n for n in ast.walk(statement) if isinstance(n, (*FUNCTIONS, ast.Lambda))]
        for name in bound_by([statement]):
            self.deferred[name].update(_mentions([statement] if functions else [], set()))
        return bound | bound_by([statement]) | imports_in([statement]).keys()

    def _read(self, nodes: Iterable[ast.AST], bound: Set[str]) -> None:
        todo, seen = list(_mentions(nodes, set())), set()
        while todo:
            if (mention := todo.pop()) not in seen:
                seen.add(mention)
                todo += self.deferred[mention[0]]
        for name, access in seen:
            if name not in bound:
                self.found[name].add(access)


def _mentions(nodes: Iterable[ast.AST], local: Set[str]) -> Iterator[Mention]:
    """Yield each global that these nodes load, in any scope, with what they take from it."""
    for node in nodes:
        children = list(ast.iter_child_nodes(node))
        if mention := _chain(node):
            if mention[0] not in local:
                yield mention
        elif isinstance(node, (*FUNCTIONS, ast.Lambda)):
            body: list[Any] = node.body if isinstance(node.body, list) else [node.body]
            shared = {
                n for part in within(body) if isinstance(part, ast.Global) for n in part.names
            }
            own = bound_by([node.args, *body]) | imports_in(body).keys()
            yield from _mentions([child for child in children if child not in body], local)
            yield from _mentions(body, {*local, *own} - shared)
        elif isinstance(node, COMPREHENSIONS):
            yield from _mentions([node.generators[0].iter], local)
            yield from _mentions(children, local | bound_by(g.target for g in node.generators))
        else:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                children.append(ast.Name(node.target.id, ast.Load()))
            yield from _mentions(children, local)


def _chain(node: ast.AST) -> Mention | None:
    """Return the name and access of an expression made only of attributes and literal keys."""
    match node:
        case ast.Name(name, ast.Load()):
            return name, ()
        case ast.Attribute(owner, attribute, ast.Load()):
            step = f".{attribute}"
        case ast.Subscript(owner, key, ast.Load()) if _is_literal(key):
            step = f"[{ast.literal_eval(key)!r}]"
        case ast.Call(ast.Attribute(owner, "get"), [key, *default], []) if all(
            map(_is_literal, [key, *default])
        ):
            step = f"[{ast.literal_eval(key)!r}]"
        case _:
            return None
    start = _chain(owner)
    return (start[0], (*start[1], step)) if start else None


def _is_literal(node: ast.AST) -> bool:
    match node:
        case ast.Constant(str() | int() | None) | ast.UnaryOp(ast.USub(), ast.Constant(int())):
            return True
        case ast.Tuple(items):
            return all(map(_is_literal, items))
    return False


def inputs_of(cell: NotebookNode) -> set[str]:
    """Return the variables that the cell reads from other cells."""
    statements = statements_of(cell)
    reading = Reading(statements, lambda path, _: Target(path))
    return reading.now | (reading.later - bound_by(statements))
