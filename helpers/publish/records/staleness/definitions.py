"""The functions, classes and constants of `helpers`, read from its source and never imported."""

import ast
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from pathlib import Path

from helpers.publish.records.staleness import syntax
from helpers.publish.records.staleness.syntax import FUNCTIONS, Reading, Target
from helpers.runtime.usage import MODULE

MOST_HOPS = 20  # of one import through another


class Module:
    """One file. `statements` has those that make each name; a method's name is `Class.method`."""

    def __init__(self, package: str, source: bytes) -> None:
        try:
            body = ast.parse(source).body
        except (SyntaxError, ValueError):  # then nothing in it is as it was
            body = []
        self.statements: dict[str, list[ast.stmt]] = defaultdict(list, {MODULE: []})
        for node in (node for tree in body if b"from ." in source for node in ast.walk(tree)):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = package.rsplit(".", node.level - 1)[0]
                node.module, node.level = ".".join(filter(None, [base, node.module])), 0
        self.imports = syntax.imports_in(body)
        own = syntax.bound_by(body)
        for statement in body:
            if isinstance(statement, ast.ClassDef):
                self._add_class(statement, statement.name)
            elif not syntax.is_inert(statement):
                names = syntax.bound_by([statement]) | (syntax.altered_by([statement]) & own)
                compound = isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try)
                for name in names | ({MODULE} if compound or not names else set()):
                    self.statements[name].append(statement)

    def _add_class(self, node: ast.ClassDef, name: str) -> None:
        shell = copy.copy(node)
        shell.body = []
        for part in node.body:
            if isinstance(part, FUNCTIONS):
                self.statements[f"{name}.{part.name}"].append(part)
            elif isinstance(part, ast.ClassDef):
                self._add_class(part, f"{name}.{part.name}")
            else:
                vars(part)["is_field"] = True  # so that `x: int` counts, as in a dataclass
                shell.body.append(part)
        self.statements[name].append(shell)


class File:
    """A module's source. It is parsed when first asked about, since a case uses few of them."""

    def __init__(self, package: str, source: bytes) -> None:
        self.package, self.source = package, source

    @cached_property
    def module(self) -> Module:
        return Module(self.package, self.source)

    def may_hold(self, word: str) -> bool:
        """Return False only if the word is surely absent: a non-ASCII name has many spellings."""
        return word == MODULE or not self.source.isascii() or word.encode() in self.source


_file = lru_cache(maxsize=1024)(File)  # every case asks about the same files


class Definition:
    """A function, class or constant. Its id is `module:name`."""

    def __init__(self, package: "Package", id: str) -> None:
        self.package, self.id = package, id
        self.module, _, self.name = id.partition(":")
        self.statements = package.files[self.module].module.statements[self.name]

    @cached_property
    def reading(self) -> Reading:
        return Reading(self.statements, partial(self.package.resolve_in, self.module))

    @property
    def is_function(self) -> bool:
        return bool(self.statements) and all(isinstance(s, FUNCTIONS) for s in self.statements)

    @property
    def members(self) -> list[str]:
        """The names of a class's methods."""
        names = (n.rpartition(".") for n in self.package.files[self.module].module.statements)
        return [last for owner, _, last in names if owner == self.name]


class Package:
    """Every module under a `helpers` folder."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, File] = {}
        self._folders = {"helpers"}
        for path in sorted(folder.rglob("[!.]*.py")):
            parts = ("helpers", *path.relative_to(folder).with_suffix("").parts)
            name = ".".join(parts).removesuffix(".__init__")
            self._folders |= {".".join(parts[:end]) for end in range(1, len(parts))}
            if path.is_file():
                self.files[name] = _file(".".join(parts[:-1]), path.read_bytes())
        self._definitions = _definitions_of(tuple(self.files.items()), frozenset(self._folders))

    def __eq__(self, other: object) -> bool:
        """Return whether both have the same source, since only then do they share a cache."""
        return isinstance(other, Package) and self._definitions is other._definitions

    def __hash__(self) -> int:
        return id(self._definitions)

    def get(self, id: str) -> Definition | None:
        module, _, name = id.partition(":")
        if module not in self.files or name not in self.files[module].module.statements:
            return None
        return self._definitions.setdefault(id, Definition(self, id))

    def named(self, name: str) -> Iterator[Definition]:
        """Yield every definition with this name, wherever it is."""
        last = name.rpartition(".")[2]
        homes = (home for home, file in self.files.items() if file.may_hold(last))
        return filter(None, (self.get(f"{home}:{name}") for home in homes))

    @cached_property
    def classes(self) -> dict[str, list[str]]:
        """For the name of each class, the modules that define one."""
        homes: dict[str, list[str]] = {}
        for home, file in self.files.items():
            if not file.may_hold("class"):
                continue
            for name, statements in file.module.statements.items():
                if statements and isinstance(statements[0], ast.ClassDef):
                    homes.setdefault(name, []).append(home)
        return homes

    def resolve_in(self, module: str, path: str, imported: bool) -> Target:
        """Return what a dotted name means in a module."""
        root = path.partition(".")[0]
        if not imported and root in self.files[module].module.statements:
            return Target(path, f"{module}:{root}")
        return self.resolve_with(self.files[module].module.imports, path, imported)

    def resolve_with(self, imports: Mapping[str, str], path: str, imported: bool) -> Target:
        """Return what a dotted name means in code that has these imports."""
        root, *rest = path.split(".")
        if imported:
            return self._follow(path.split("."))
        if root in imports:
            return self._follow([*imports[root].split("."), *rest])
        return self._through_stars(imports, [root, *rest], 0) or Target(path)

    def _follow(self, parts: list[str], hops: int = 0) -> Target:
        if parts[0] != "helpers" or hops > MOST_HOPS:
            return Target(".".join(parts))
        module, rest = "helpers", parts[1:]
        while rest and self._exists(inner := f"{module}.{rest[0]}"):
            module, rest = inner, rest[1:]
        if not rest:
            return Target(module.rpartition(".")[2], f"{module}:{MODULE}")
        imports = self.files[module].module.imports if module in self.files else {}
        if not self.get(id := f"{module}:{rest[0]}"):
            if rest[0] in imports:
                return self._follow([*imports[rest[0]].split("."), *rest[1:]], hops + 1)
            if found := self._through_stars(imports, rest, hops):
                return found
        return Target(".".join(rest), id)

    def _through_stars(
        self, imports: Mapping[str, str], parts: list[str], hops: int
    ) -> Target | None:
        for module in _starred(imports):
            target = self._follow([*module.split("."), *parts], hops + 1)
            if target.id and self.get(target.id):
                return target
        return None

    def _exists(self, module: str) -> bool:
        return module in self.files or module in self._folders


@lru_cache(maxsize=1)
def _definitions_of(modules: object, folders: object) -> dict[str, Definition]:
    """Return the cache of definitions that packages with this source share."""
    return {}


def _starred(imports: Mapping[str, str]) -> Iterable[str]:
    return [module for name, module in reversed(list(imports.items())) if name.endswith("*")]
