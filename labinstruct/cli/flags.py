"""Flags for the keys of a settings class.

They are parsed as text and validated with the rest of the settings, so that a mistake gets the
same message on the command line as in a file.
"""

from collections.abc import Iterator
from dataclasses import asdict, make_dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from labinstruct.benchmark.folder import load_tasks, prepared, require_inputs
from labinstruct.benchmark.task import Task
from labinstruct.models.settings import FrameCounts
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.schema import table_of, validate

DOT = "__"


def flags_for(
    model: type[BaseModel], prefix: str = "", *, required: str = "", defaults: bool = True
) -> Any:
    """An annotation that gives a command one flag per key. Read the result with `given`."""
    fields: list[Any] = []
    for key, field in _keys(model):
        shown = defaults and isinstance(field.default, str | int | float)
        hint = f"(default: {field.default})" if shown else ""
        flag = tyro.conf.arg(
            name=prefix + key.replace("_", "-"),
            prefix_name=False,
            metavar="VALUE",
            help=field.description,
            help_behavior_hint="(required)" if key == required else hint,
        )
        name = key.replace(".", DOT)
        optional = (name, Annotated[str | None, flag], None)
        fields.append((name, Annotated[str, flag]) if key == required else optional)
    return make_dataclass(model.__name__, fields, kw_only=True, namespace={"__doc__": " "})


def given(flags: Any) -> dict[str, str]:
    """The flags that were typed, by dotted key."""
    return {name.replace(DOT, "."): v for name, v in asdict(flags).items() if v is not None}


def tasks_to_film(data: Path, level: str | None, only_prepared: bool) -> list[Task]:
    tasks = load_tasks(data, level)
    tasks = prepared(tasks) if only_prepared else tasks
    require_inputs(tasks)
    return tasks


def judge_settings(flags: Any) -> JudgeSettings:
    return validate(JudgeSettings, given(flags), "flags")


def _keys(model: type[BaseModel]) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in model.model_fields.items():
        table = table_of(field)
        if table in (None, FrameCounts):
            yield name, field
        if table:
            yield from ((f"{name}.{key}", inner) for key, inner in _keys(table))
