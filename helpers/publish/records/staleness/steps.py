"""The part of a notebook that its measurements rest on, which leaves out its claims' wording."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

from nbformat import NotebookNode

from helpers.publish.notebooks import INJECTED, code_cells, measures, statements_of, tags
from helpers.publish.records.staleness import syntax
from helpers.publish.records.staleness.definitions import Package
from helpers.publish.records.staleness.syntax import Reading, Target, dotted

WORDING = ("sentence", "unit", "mended_in")


class Step(NamedTuple):
    """A measuring cell, or one statement of another cell that a claim or a measurement needs."""

    cell: str
    whole: bool
    reading: Reading


def steps_of(notebook: NotebookNode, package: Package) -> list[Step]:
    code = tuple((cell.id, cell.source, tuple(tags(cell))) for cell in code_cells(notebook))
    return list(_steps_of(code, package))


@lru_cache(maxsize=64)  # a build asks about each notebook five times
def _steps_of(
    sources: tuple[tuple[str, str, tuple[str, ...]], ...], package: Package
) -> list[Step]:
    notebook = NotebookNode(
        cells=[
            NotebookNode(
                cell_type="code", id=id, source=source, metadata=NotebookNode(tags=list(marks))
            )
            for id, source, marks in sources
        ]
    )
    cells = [cell for cell in code_cells(notebook) if INJECTED not in tags(cell)]
    code = [statements_of(cell) for cell in cells]
    imports: dict[str, str] = {}
    for cell, statements in zip(cells, code, strict=True):
        imports = imports if "exercise" in tags(cell) else syntax.imports_in(statements) | imports
    names = names_of_claim(notebook)
    for cell, statements in zip(cells, code, strict=True):
        for call in claim_calls(statements, names):
            remove_wording(call, recomputed=not measures(cell) and "exercise" not in tags(cell))
    kept = _without_unused(_Slice(code, names).of(map(measures, cells)))

    steps: list[Step] = []
    for cell, everything, statements in zip(cells, code, kept, strict=True):
        imports = imports | syntax.imports_in(everything)
        resolve = partial(package.resolve_with, imports)
        groups = [statements] if measures(cell) else [[one] for one in statements]
        steps += [Step(cell.id, measures(cell), Reading(group, resolve)) for group in groups]
    runs = groupby((step for step in steps if step.reading.form), _is_lone_claim)
    return [  # claims that stand side by side may be put in any order
        step
        for claims, run in runs
        for step in (sorted(run, key=lambda step: step.reading.digest) if claims else run)
    ]


def names_of_claim(notebook: NotebookNode) -> set[str]:
    imports = syntax.imports_in(s for cell in code_cells(notebook) for s in statements_of(cell))
    return {"claim"} | {name for name, path in imports.items() if path.endswith(".claim")}


class _Slice:
    """A program slice: from the last cell back, each statement that sets something wanted."""

    def __init__(self, code: list[list[ast.stmt]], claim_names: set[str]) -> None:
        self.code, self.claimers = code, set(claim_names)
        self.wanted: set[str] = set()
        self.behind: dict[str, set[str]] = defaultdict(set)  # what using a name may also read
        for statement in (statement for cell in code for statement in cell):
            reading = _plainly(statement)
            reached = reading.later.union(*(self.behind[name] for name in reading.now))
            for name in syntax.bound_by([statement]):
                self.behind[name] |= reached
                self.claimers |= {name} if self._claims(statement) else set()

    def of(self, measuring: Iterable[bool]) -> list[list[ast.stmt]]:
        backward = reversed(list(zip(self.code, measuring, strict=True)))
        return [self._block(statements, whole) for statements, whole in backward][::-1]

    def _block(self, statements: list[ast.stmt], whole: bool, sure: bool = True) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for statement in reversed(statements):
            sets = syntax.bound_by([statement])
            if not whole and isinstance(statement, ast.If):
                kept[:0] = self._branches(statement)
            elif whole or self._claims(statement) or self._is_wanted(statement):
                if sure and not isinstance(statement, ast.If | ast.Try | ast.While | ast.Match):
                    self.wanted -= sets
                self._want(statement)
                kept.insert(0, statement)
        return kept

    def _branches(self, statement: ast.If) -> list[ast.stmt]:
        pruned = ast.If(statement.test, [], [])
        pruned.orelse = self._block(statement.orelse, whole=False, sure=False)
        pruned.body = self._block(statement.body, whole=False, sure=False)
        if not (pruned.body or pruned.orelse or self._is_wanted(statement.test)):
            return []
        self._want(statement.test)
        return [pruned]

    def _claims(self, node: ast.AST) -> bool:
        reading = _plainly(node)
        mentioned = reading.now | reading.later | ({"claim"} & reading.attributes)
        return bool(self.claimers & mentioned)

    def _is_wanted(self, node: ast.AST) -> bool:
        return bool(self.wanted & (syntax.bound_by([node]) | syntax.altered_by([node])))

    def _want(self, node: ast.AST) -> None:
        reading = _plainly(node)
        defines = isinstance(node, syntax.FUNCTIONS)  # its body is read when it is used
        found, todo = set[str](), list(reading.now if defines else reading.now | reading.later)
        while todo:
            if (name := todo.pop()) not in found:
                found.add(name)
                todo += self.behind[name]
        self.wanted |= found


def _without_unused(code: list[list[ast.stmt]]) -> list[list[ast.stmt]]:
    """Leave out each plain function whose name is nowhere else, not even in a string."""
    forms = [_plainly(statement).form for cell in code for statement in cell]
    counts = Counter(re.findall(r"\w+", ascii(forms).replace("\\n", " ")))

    def is_unused(node: ast.stmt) -> bool:
        return (
            isinstance(node, ast.FunctionDef) and not node.decorator_list and counts[node.name] == 1
        )

    kept = [[node for node in cell if not is_unused(node)] for cell in code]
    return code if kept == code else _without_unused(kept)


def _is_lone_claim(step: Step) -> bool:
    return not step.whole and any(use.id.endswith(":claim") for use in step.reading.uses[:1])


def _plainly(node: ast.AST) -> Reading:
    if "plainly" not in vars(node):
        vars(node)["plainly"] = Reading([node], lambda path, _: Target(path))
    return vars(node)["plainly"]


def claim_calls(statements: Iterable[ast.AST], names: Collection[str]) -> Iterator[ast.Call]:
    """Yield the calls of `claim`, which goes by any of these names."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Call) and (dotted(node.func) or "").rpartition(".")[2] in names:
            yield node


def remove_wording(call: ast.Call, recomputed: bool) -> None:
    """Take the wording out of a call.

    Unless it is `recomputed` at each build, only its fixed text can be replaced, and the
    expressions between stay.
    """
    left = [_argument(call, field) for field in WORDING]
    call.args = [*call.args[:1], *call.args[2:]]
    call.keywords = [keyword for keyword in call.keywords if keyword.arg not in WORDING]
    for field, node in zip(WORDING, left, strict=True):
        if not recomputed and (gaps := [p for p in _parts(node) if not isinstance(p, str)]):
            call.keywords.append(ast.keyword(field, ast.List(gaps, ast.Load())))


def reworded(claim: dict[str, Any], old: ast.Call, new: ast.Call) -> dict[str, Any] | None:
    """Return the claim as the new call words it, or None if the old call did not make it."""
    changes = {}
    for field in ("id", *WORDING):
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
    """Return the fixed text, and the expressions that fill the gaps in it."""
    match node:
        case None | ast.Constant(None):
            return []
        case ast.Constant(str(text)):
            return [text]
        case ast.JoinedStr(values):
            return [part for value in values for part in _parts(value)]
    return [node]
