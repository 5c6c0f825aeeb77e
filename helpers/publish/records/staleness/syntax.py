"""Code reduced to what it does: no comments, docstrings, annotations, layout or import paths."""

import ast
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
SCOPES = *FUNCTIONS, ast.Lambda, ast.ClassDef, *COMPREHENSIONS
READ_BY_COMPILERS = ("jit", "custom_op", "triton_op", "script")  # these decorators use annotations
CHANGE_A_FIELD = ("constexpr", "ClassVar", "InitVar", "KW_ONLY")  # and these annotations have force

Scope = Mapping[str, str | None]  # a local name, and its dotted path if it was imported


class Target(NamedTuple):
    """What a dotted name leads to: words for it, and its id if it is defined in `helpers`."""

    label: str
    id: str | None = None


class Use(NamedTuple):
    """One mention of a definition in `helpers`. If it is not `called`, it is handed on."""

    id: str
    called: bool


class Reading:
    """Some statements, read once.

    `resolve(path, imported)` follows a dotted name, which is an import's or else a global's.

    Attributes:
        form: Nested lists, the same in every version of Python.
        uses: The definitions in `helpers` that the code mentions, in order.
        attributes: Every name that follows a dot.
        now: The globals that running the statements reads before it sets them.
        later: The globals that their functions read when called.
    """

    def __init__(self, nodes: Iterable[ast.AST], resolve: Callable[[str, bool], Target]) -> None:
        self.uses: list[Use] = []
        self.attributes: set[str] = set()
        self.now: set[str] = set()
        self.later: set[str] = set()
        self._resolve, self._set, self._depth, self._typed = resolve, set[str](), 0, False
        self.form = self._read(list(nodes), {})

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii(self.form).encode()).hexdigest()[:16]

    def _read(self, node: Any, scope: Scope, called: bool = False) -> Any:
        if isinstance(node, list):
            return [self._read(item, scope) for item in node if not is_inert(item)]
        if not isinstance(node, ast.AST):
            return node
        if (path := dotted(node)) and isinstance(getattr(node, "ctx", None), ast.Load):
            return self._name(path, scope, called)
        match node:
            case ast.Constant(value):
                return ["Constant", ascii(value)]
            case ast.JoinedStr(values):
                return ["JoinedStr", self._read([v for v in values if _text(v) != ""], scope)]
            case ast.Name(name):
                self._set |= set() if name in scope else {name}
            case ast.Attribute(_, attribute):
                self.attributes.add(attribute)
            case ast.AugAssign(ast.Name(name)):
                self._name(name, scope, False)
            case ast.AnnAssign(target, hint, value) if not self._has_force(hint):
                return self._read(ast.Assign([target], value), scope)  # type: ignore[arg-type]
            case ast.arg(name, hint):
                return [name, self._read(hint, scope) if hint and self._has_force(hint) else None]
        return self._scoped(node, scope) if isinstance(node, SCOPES) else self._fields(node, scope)

    def _fields(self, node: ast.AST, outer: Scope, inner: Scope | None = None) -> Any:
        forms = {}
        # What is assigned is read before what it is assigned to.
        for field in sorted(node._fields, key=lambda f: f not in ("value", "iter", "context_expr")):
            if field not in ("returns", "type_comment", "type_params", "ctx"):
                outside = inner is None or field in ("args", "decorator_list", "bases")
                scope = outer if outside or inner is None else inner
                forms[field] = self._read(getattr(node, field, None), scope, field == "func")
        kept = [[field, forms[field]] for field in sorted(forms) if forms[field] not in (None, [])]
        return [type(node).__name__, kept]

    def _scoped(self, node: Any, scope: Scope) -> Any:
        before = self._depth, self._typed
        inside = list(ast.iter_child_nodes(node))
        own: dict[str, str | None] = dict.fromkeys(bound_by(inside))
        if isinstance(node, ast.ClassDef):  # its own names do not hide globals from its functions
            own = {}
        elif not isinstance(node, COMPREHENSIONS):
            self._depth += 1
            self._typed |= is_compiled(node)
        shared = {n for part in within(inside) if isinstance(part, ast.Global) for n in part.names}
        inner = {k: v for k, v in {**scope, **own, **imports_in(inside)}.items() if k not in shared}
        if isinstance(node, COMPREHENSIONS) and (source := dotted(node.generators[0].iter)):
            self._name(source, scope, False)  # `[x for x in x]` reads the outer x
        form = self._fields(node, scope, inner)
        self._depth, self._typed = before
        return form

    def _name(self, path: str, scope: Scope, called: bool) -> Any:
        root, *rest = path.split(".")
        self.attributes.update(rest)
        if root not in scope:
            if self._depth:
                self.later.add(root)
            elif root not in self._set:
                self.now.add(root)
            target = self._resolve(path, False)
        elif imported := scope[root]:
            target = self._resolve(".".join([imported, *rest]), True)
        else:
            return ["Local", path]
        if target.id:
            self.uses.append(Use(target.id, called))
        return ["Global", target.label]

    def _has_force(self, hint: ast.expr) -> bool:
        return self._typed or any(word in ast.unparse(hint) for word in CHANGE_A_FIELD)


def is_inert(node: Any) -> bool:
    """Return whether a statement does nothing, once its imports have been followed."""
    match node:
        case ast.ImportFrom(module, [ast.alias("*")], 0):
            return (module or "").partition(".")[0] == "helpers"
        case ast.Import() | ast.ImportFrom() | ast.Pass():
            return True
        case ast.Expr(ast.Constant(str())):
            return True
        case ast.AnnAssign(value=None):
            return not getattr(node, "is_field", False)
        case ast.If(test, body, orelse):
            return dotted(test) is not None and all(map(is_inert, body + orelse))
    return False


def is_compiled(function: ast.AST) -> bool:
    """Return whether a compiler, such as Triton, reads this function's source."""
    decorators = [getattr(one, "func", one) for one in getattr(function, "decorator_list", [])]
    return any((dotted(one) or "").rpartition(".")[2] in READ_BY_COMPILERS for one in decorators)


def dotted(node: ast.AST) -> str | None:
    """Return the text of a name such as `a.b.c`, or None for any other expression."""
    if isinstance(node, ast.Attribute):
        return (head := dotted(node.value)) and f"{head}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def within(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield these nodes and all below them, but not the insides of functions and the like."""
    todo = list(nodes)[::-1]
    while todo:
        yield (node := todo.pop())
        if not isinstance(node, (*SCOPES, ast.Name, ast.Constant)):
            todo += list(ast.iter_child_nodes(node))[::-1]


def bound_by(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that these nodes assign or define in their own scope, imports apart."""
    names = set()
    for node in within(nodes):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
                names.add(name)
            case ast.ImportFrom() | ast.Import() | ast.alias():
                pass
            case _ if isinstance(defined := getattr(node, "name", None), str):
                names.add(defined)
    return names


def altered_by(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names whose objects these nodes may change, as `a[0] = 1` and `a.sort()` do."""
    names = set()
    for node in within(nodes):
        match node:
            case ast.Attribute(root, ctx=ast.Store() | ast.Del()):
                pass
            case ast.Subscript(root, ctx=ast.Store() | ast.Del()):
                pass
            case ast.Expr(ast.Call(ast.Attribute(root))):
                pass
            case _:
                continue
        while isinstance(root, ast.Attribute | ast.Subscript | ast.Call):
            root = root.func if isinstance(root, ast.Call) else root.value
        names |= {root.id} if isinstance(root, ast.Name) else set()
    return names


def imports_in(nodes: Iterable[ast.AST]) -> dict[str, str]:
    """Return the dotted path of each imported name. The key of a star import ends in "*"."""
    paths = {}
    for node in within(nodes):
        if isinstance(node, ast.Import):
            for one in node.names:
                top = one.name.partition(".")[0]
                paths[one.asname or top] = one.name if one.asname else top
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            for one in node.names:
                name = f"{module}.*" if one.name == "*" else one.asname or one.name
                paths[name] = module if one.name == "*" else f"{module}.{one.name}"
    return paths


def _text(node: ast.AST) -> Any:
    return node.value if isinstance(node, ast.Constant) else None
