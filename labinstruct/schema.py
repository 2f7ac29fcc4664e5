"""Validate settings and files. Letter case and spacing are forgiven, and mistakes are named."""

import difflib
import re
import reprlib
from collections.abc import Iterator, Mapping
from enum import StrEnum
from functools import lru_cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Self, TypeVar, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from labinstruct.errors import InputError
from labinstruct.files import check_format, read_json

MAX_PROBLEMS_PER_FILE = 50


@lru_cache(maxsize=4096)  # every key of every file is folded, and there are few of them
def fold(name: str) -> str:
    """Normalise a name, so that `Action Fidelity` and ` ACTION-FIDELITY` are `action_fidelity`."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


class Word(StrEnum):
    """A string enum that accepts its values in any letter case or spacing."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((word for word in cls if fold(word) == fold(str(value))), None)


def split_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _as_list(value: Any) -> Any:
    return split_commas(value) if isinstance(value, str) else value


Names = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_list)]
"""A list of names. A flag gives it as one text with commas."""


class Record(BaseModel):
    """A document that other tools also write, so an unknown key is not an error."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keys_in_any_case(cls, document: Any) -> Any:
        return _with_field_names(cls, document) if isinstance(document, dict) else document


class Settings(Record):
    """A table of settings, in which an unknown key is a typing mistake."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_type_it(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[info.field_name or ""]
        if isinstance(value, bool) and field.annotation is not bool:
            raise ValueError("this key does not take true or false. Give it another value.")
        return _as_listed(value, field.annotation) if isinstance(value, str) else value


def _as_listed(word: str, kind: Any) -> str:
    """Return the choice that a word means in any letter case, or else the word itself."""
    literals = [each for each in (kind, *get_args(kind)) if get_origin(each) is Literal]
    choices = (str(choice) for literal in literals for choice in get_args(literal))
    return next((choice for choice in choices if fold(choice) == fold(word)), word)


def _with_field_names(model: type[BaseModel], document: dict[str, Any]) -> dict[str, Any]:
    """Return the document with each key spelt like the model's field of that name."""
    fields = {fold(name): name for name in model.model_fields}
    clean: dict[str, Any] = {}
    for key, value in document.items():
        name = fields.get(fold(key), fold(key))
        if name in clean and name in model.model_fields:
            raise ValueError(f"{name} is given twice, in different spellings. Remove one.")
        clean[name] = value
    return clean


M = TypeVar("M", bound=BaseModel)


def validate(model: type[M], document: Any, source: object) -> M:
    """Build `model`, or raise an error that names the source and each wrong field."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        problems = [_describe(model, each) for each in error.errors()[:MAX_PROBLEMS_PER_FILE]]
        raise InputError("\n".join(f"{source}: {problem}" for problem in problems)) from None


def read_record(model: type[M], path: Path, known_format: int) -> M:
    """Read one of our JSON files. A later format is refused before its content is validated."""
    document = read_json(path)
    if isinstance(document, dict) and isinstance(document.get("format"), int):
        check_format(path, document["format"], known_format)
    return validate(model, document, path)


def table_of(field: FieldInfo) -> type[BaseModel] | None:
    """Return the model of a field that is itself a table."""
    is_optional = isinstance(field.annotation, UnionType)
    kind = get_args(field.annotation)[0] if is_optional else field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def repeated_table_of(field: FieldInfo) -> type[BaseModel] | None:
    """Return the model of a field that is an array of tables."""
    kind = get_args(field.annotation)[0] if get_origin(field.annotation) is tuple else None
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def type_of(field: FieldInfo) -> str | list[str]:
    """Return the name of a key's type for its help, or its choices if it has a fixed set."""
    kind: Any = field.annotation
    while get_origin(kind) in (Union, UnionType, Annotated):
        kind = get_args(kind)[0]
    if kind is bool:
        return ["true", "false"]
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if get_origin(kind) in (tuple, dict):
        return "list" if get_origin(kind) is tuple else "table"
    if issubclass(kind, StrEnum):
        return [word.value for word in kind]
    return "text" if kind is str else str(kind.__name__)


def dotted_keys(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        if table := table_of(field) or repeated_table_of(field):
            yield from (f"{name}.{key}" for key in dotted_keys(table))


def flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested tables by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        dotted = prefix + key
        flat |= flatten(value, f"{dotted}.") if isinstance(value, dict) else {dotted: value}
    return flat


def plain_values(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a Python caller's settings by dotted key, with paths as text, as flags give them."""
    flat = flatten(overrides)
    return {k: str(value) if isinstance(value, Path) else value for k, value in flat.items()}


def nest(values: Mapping[str, Any], source: object) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for dotted, value in values.items():
        *tables, key = dotted.split(".")
        table = nested
        for name in tables:
            if not isinstance(table := table.setdefault(name, {}), dict):
                raise InputError(f"{source}: {name} should be a table, such as [{name}].")
        table[key] = value
    return nested


def _describe(model: type[BaseModel], problem: ErrorDetails) -> str:
    key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"]).lstrip(".")
    match problem["type"]:
        case "extra_forbidden":
            return f"unknown key {key}. Did you mean {_nearest_key(model, key)}?"
        case "missing":
            return f"{key} is missing. Add it."
        case "value_error":
            reason = str(problem["ctx"]["error"])
            return reason if reason.startswith(key) else f"{key}: {reason}"
        case "model_type":
            return f"{key or 'the content'} should be a table of keys and values."
    return f"{key} is {reprlib.repr(problem['input'])}. {problem['msg']}."


def _nearest_key(model: type[BaseModel], wrong: str) -> str:
    def similarity(key: str) -> float:
        # The last part counts double, to find a correct name that is in the wrong table.
        last = difflib.SequenceMatcher(None, wrong.split(".")[-1], key.split(".")[-1]).ratio()
        return 2 * last + difflib.SequenceMatcher(None, wrong, key).ratio()

    return max(dotted_keys(model), key=similarity)
