"""Load a user's class or function from `package.module:name` or `file.py:name`.

This runs the user's code. Call it only for a path from a recipe, flag or argument that the user
has given, and never for one that is read from a run, a report or an export.
"""

import ast
import importlib.util
import inspect
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from labinstruct.errors import InputError
from labinstruct.files import digest


def is_import_path(name: str) -> bool:
    return name.rpartition(":")[2].strip().isidentifier() and ":" in name


def with_absolute_file(path: str, start: Path) -> str:
    """Resolve the file of a `file.py:name` from `start`. Any other text is returned as it is."""
    source, name = _split(path)
    if not source.endswith(".py"):
        return path
    return f"{(start / Path(source).expanduser()).resolve()}:{name}"


def without_folder(path: str) -> str:
    """Return the form that results record, which stays the same when the file is moved."""
    source, name = _split(path)
    return f"{Path(source).name}:{name}" if source and is_import_path(path) else path


def load_object(path: str, key: str) -> Any:
    """`key` is the setting that holds the path. Error messages name it."""
    name, module = _split(path)[1], _load_module(path, key)
    if not hasattr(module, name):
        raise InputError(f"{key} is {path!r}, but that module defines no {name}. Check the name.")
    return getattr(module, name)


def code_fingerprint(path: str, key: str) -> str:
    """Fingerprint the object's code, and the top-level code in its file that it refers to.

    Comments, formatting and unrelated definitions make no difference. Other files are not read.
    """
    name, module = _split(path)[1], _load_module(path, key)
    target = load_object(path, key)
    if inspect.isfunction(target) or inspect.isclass(target):  # it may be imported from elsewhere
        home, own_name = sys.modules.get(target.__module__), target.__qualname__
        if home and vars(home).get(own_name) is target:
            name, module = own_name, home
    file = Path(getattr(module, "__file__", None) or "")
    if file.suffix != ".py":  # a notebook, or a compiled module
        return ""

    statements = ast.parse(file.read_bytes()).body
    used: dict[int, ast.stmt] = {}
    names = {name}
    while found := {
        number: statement
        for number, statement in enumerate(statements)
        if number not in used and names & _names_set_by(statement)
    }:
        used |= found
        nodes = (node for statement in found.values() for node in ast.walk(statement))
        names |= {node.id for node in nodes if isinstance(node, ast.Name)}
    return digest(*(ast.unparse(used[number]) for number in sorted(used)))


def _names_set_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        nodes = (node for target in targets for node in ast.walk(target))
        return {node.id for node in nodes if isinstance(node, ast.Name)}
    return set()


def _split(path: str) -> tuple[str, str]:
    source, _, name = path.rpartition(":")
    return source.strip(), name.strip()


def _load_module(path: str, key: str) -> ModuleType:
    source, name = _split(path)
    if not source or not name.isidentifier():
        raise InputError(f"{key} is {path!r}. Write it as file.py:name or package.module:name.")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{key} is {path!r}, but there is no file {source}. Check the path.")
    try:
        return _run_file(Path(source)) if source.endswith(".py") else import_module(source)
    except Exception as error:  # a user's module may raise anything
        raise InputError(
            f"{key} is {path!r}, but importing {source} failed with {type(error).__name__}: "
            f"{error}. Run the command with --debug to see where."
        ) from error


def _run_file(file: Path) -> ModuleType:
    """Run a file once for each content that it has had, so that a notebook sees an edit."""
    code = file.read_bytes()
    name = f"labinstruct_plugin_{digest(str(file.resolve()), code)}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file.resolve())
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            exec(compile(code, file.resolve(), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
