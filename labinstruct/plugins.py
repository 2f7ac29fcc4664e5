"""Load a user's class or function from `package.module:name` or `file.py:name`.

This runs the user's code. Call it only for a path from a recipe, flag or argument that the user
has given, and never for one that is read from a run, a report or an export.
"""

import importlib.util
import inspect
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from labinstruct.errors import InputError
from labinstruct.files import digest
from labinstruct.user_code import Source

_loaded: dict[str, dict[Path, bytes]] = {}
"""The files behind each of a user's modules, as they were when it was loaded."""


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


def table_of_objective(name: str) -> str:
    """Return the recipe's table that has the keys of the objective with this name."""
    return "objective" if is_import_path(name) else name


def load_object(path: str, key: str) -> Any:
    """`key` is the setting that holds the path. Error messages name it."""
    name, module = _split(path)[1], _load_module(path, key)
    if not hasattr(module, name):
        raise InputError(f"{key} is {path!r}, but that module defines no {name}. Check the name.")
    return getattr(module, name)


def code_fingerprint(path: str, key: str) -> str:
    """Fingerprint the object's code, all that it uses in its file, and the user's imported files.

    Comments, formatting, the files' places and unrelated definitions make no difference.
    """
    name, module = _split(path)[1], _load_module(path, key)
    target = load_object(path, key)
    if inspect.isfunction(target) or inspect.isclass(target):  # it may be imported from elsewhere
        home, own_name = sys.modules.get(target.__module__), target.__qualname__
        if home and vars(home).get(own_name) is target:
            name, module = own_name, home
    if not (source := Source.of(module)):
        return ""
    return f"{source.definitions_of(name)}+{source.whole_of(name, is_script=False)}"


@cache  # the file may be edited while the class is in use
def class_fingerprint(kind: type) -> str:
    """For an object that a program passes. The rest of that program is no part of it."""
    source = Source.of(sys.modules.get(kind.__module__))
    return source.whole_of(kind.__qualname__.partition(".")[0], is_script=True) if source else ""


def own_part(fingerprint: str) -> str:
    """Return the part of a code fingerprint that covers only the definitions in one file."""
    return fingerprint.partition("+")[0]


def same_code(one: str | None, other: str | None) -> bool:
    """A record that has only the first part of a fingerprint is compared by that part."""
    one, other = one or "", other or ""
    return one in (other, own_part(other)) or other == own_part(one)


def _split(path: str) -> tuple[str, str]:
    source, _, name = path.rpartition(":")
    return source.strip(), name.strip()


def _load_module(path: str, key: str) -> ModuleType:
    source, name = _split(path)
    if not source or not name.isidentifier():
        raise InputError(f"{key} is {path!r}. Write it as file.py:name or package.module:name.")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{key} is {path!r}, but there is no file {source}. Check the path.")
    _forget_if_edited(_loaded.pop(source, {}))
    try:
        module = _run_file(Path(source)) if source.endswith(".py") else import_module(source)
        if not source.startswith("labinstruct.") and (code := Source.of(module)):
            _loaded[source] = {f: f.read_bytes() for f in (code.file, *code.imported_files())}
        return module
    except Exception as error:  # a user's module may raise anything
        raise InputError(
            f"{key} is {path!r}, but importing {source} failed with {type(error).__name__}: "
            f"{error}. Run the command with --debug to see where."
        ) from error


def _forget_if_edited(files: dict[Path, bytes]) -> None:
    """Otherwise a notebook would run the old code under the fingerprint of the new."""
    edited = [file for file, code in files.items() if file.exists() and file.read_bytes() != code]
    if not edited:
        return
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).absolute() in files:
            del sys.modules[name]
    for file in edited:  # Python takes bytecode as fresh after an edit within the same second
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(file))).unlink()


def _run_file(file: Path) -> ModuleType:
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
