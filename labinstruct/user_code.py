"""Read what a user's code consists of, without running it: its statements and its own imports."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Self

from labinstruct.files import digest

INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
# These are not the user's own, even in a checkout.
LIBRARIES = ("labinstruct", "diffusers", "transformers", "peft", "torch", "trl")
DEFINITIONS = ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign | ast.AugAssign


@dataclass(frozen=True)
class Source:
    file: Path
    package: str

    @classmethod
    def of(cls, module: ModuleType | None) -> Self | None:
        """A notebook and a compiled module have no source."""
        file = Path(getattr(module, "__file__", None) or "").absolute()
        package = getattr(module, "__package__", None) or ""
        return cls(file, package) if file.suffix == ".py" and file.is_file() else None

    @cached_property
    def statements(self) -> list[ast.stmt]:
        try:
            return ast.parse(self.file.read_bytes()).body
        except SyntaxError:  # it is imported only on a path that is never taken
            return []

    def definitions_of(self, name: str) -> str:
        """Fingerprint the top-level definition of `name`, and the definitions that it refers to."""
        definitions = [each for each in self.statements if isinstance(each, DEFINITIONS)]
        return _fingerprint(_needed(definitions, {name}))

    def whole_of(self, name: str, is_script: bool) -> str:
        """Also cover the imports, and the statements that run by themselves, unless `is_script`."""
        loose = [] if is_script else list(filter(_runs_by_itself, self.statements))
        used = _needed(self.statements, {name}, loose)
        files = self.imported_files(used if is_script else None)
        others = sorted(_fingerprint(Source(file, "").statements) for file in files)
        # One line may also import names for other code, so only the needed ones count.
        names = _names_in(used) | {name}
        imports = sorted(
            f"{getattr(each, 'module', '')} {ast.unparse(alias)}"
            for each in used
            if isinstance(each, ast.Import | ast.ImportFrom)
            for alias in each.names
            if _bound_by(alias) in names
        )
        own = (each for each in used if not isinstance(each, ast.Import | ast.ImportFrom))
        return digest(_fingerprint(own), *imports, *others)

    def imported_files(self, statements: Sequence[ast.stmt] | None = None) -> set[Path]:
        """Return the user's own files that these statements import, at any depth."""
        found, waiting = {self.file}, list(self._imports(statements or self.statements))
        while waiting:
            if (source := waiting.pop()).file not in found:
                found.add(source.file)
                waiting += source._imports(source.statements)
        return found - {self.file}

    def _imports(self, statements: Sequence[ast.stmt]) -> Iterator["Source"]:
        depth = len(self.package.split(".")) if self.package else 0
        for node in (node for statement in statements for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.level <= depth:
                module = resolve_name("." * node.level + (node.module or ""), self.package)
                names = [f"{module}.{alias.name}" for alias in node.names]
            else:
                continue
            for spec in (spec for name in names for spec in self._users_modules(name)):
                if spec.origin and spec.origin.endswith(".py"):
                    yield Source(Path(spec.origin).absolute(), spec.parent or "")

    def _users_modules(self, name: str) -> Iterator[ModuleSpec]:
        """Yield each package on the way to `name`, and then the module, if it is one."""
        top, *parts = name.split(".")
        if top in LIBRARIES or top in sys.stdlib_module_names:
            return
        try:  # a function may put the file's folder on the path just before it imports
            spec = find_spec(top) or PathFinder.find_spec(top, [str(self.file.parent)])
        except ValueError:  # a module that was made by hand
            return
        places = spec and (spec.submodule_search_locations or [spec.origin or ""])
        is_installed = any(place.startswith(INSTALLED) for place in places or ())
        if is_installed and top != self.package.partition(".")[0]:
            return
        while spec:
            yield spec
            if not (parts and (folders := list(spec.submodule_search_locations or ()))):
                return
            spec = PathFinder.find_spec(f"{spec.name}.{parts.pop(0)}", folders)


def _needed(
    statements: Sequence[ast.stmt], names: set[str], used: Sequence[ast.stmt] = ()
) -> list[ast.stmt]:
    """Return `used`, and the statements that set `names` or a name that a returned one has."""
    while True:
        names = names | _names_in(used)
        more = [each for each in statements if each in used or names & _names_set_by(each)]
        if len(more) == len(used):
            return more
        used = more


def _names_in(statements: Iterable[ast.stmt]) -> set[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {"*", *(node.id for node in nodes if isinstance(node, ast.Name))}


def _names_set_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set(map(_bound_by, statement.names))
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        nodes = (node for target in targets for node in ast.walk(target))
        return {node.id for node in nodes if isinstance(node, ast.Name)}
    return set()


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _runs_by_itself(statement: ast.stmt) -> bool:
    """Such a statement, as in `LIMITS.update(...)`, may change anything."""
    if isinstance(statement, ast.Expr):  # the search path only says where the files are
        return isinstance(statement.value, ast.Call) and "sys.path." not in ast.unparse(statement)
    if isinstance(statement, ast.If):
        return "__name__" not in ast.unparse(statement.test)
    return not isinstance(statement, DEFINITIONS | ast.Import | ast.ImportFrom)


def _fingerprint(statements: Iterable[ast.stmt]) -> str:
    return digest(*map(ast.unparse, statements))
