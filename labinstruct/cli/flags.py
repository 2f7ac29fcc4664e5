"""Make a flag for each key of a settings class, and the flags that several commands share.

Flags are parsed as text and validated with the other settings, so that a mistake gets the same
message on the command line as in a file.
"""

from collections.abc import Collection, Iterator
from dataclasses import asdict, make_dataclass
from typing import Annotated, Any, TypeAlias

import tyro
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from labinstruct.errors import InputError
from labinstruct.estimate.compute_cost import Hardware
from labinstruct.eval.planner import PlannerSettings
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.settings import FrameCounts, GenerationSettings, LoadingSettings
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.schema import table_of, type_of, validate

DOT = "__"

LevelFlag: TypeAlias = Annotated[str | None, tyro.conf.arg(metavar="{L1,L2}")]


def flags_for(
    model: type[BaseModel],
    prefix: str = "",
    *,
    required: str = "",
    defaults: bool = True,
    without: Collection[str] = (),
) -> Any:
    """Return an annotation that gives a command one flag for each key. Read it with `given`."""
    fields: list[Any] = []
    for key, field in _keys(model):
        if key in without:
            continue
        hint = "(required)" if key == required else ""
        if defaults and isinstance(field.default, str | int | float) and not _is_switch(key):
            hint = f"(default: {_as_typed(field.default)})"
        flag = tyro.conf.arg(
            name=prefix + key.replace("_", "-"),
            aliases=["--judge.moved"] if prefix + key == "moved" else None,
            prefix_name=False,
            metavar="INT" if table_of(field) is FrameCounts else _metavar(key, field),
            help=" ".join((field.description or "").split()),
            help_behavior_hint=hint,
        )
        name = key.replace(".", DOT)
        if key == required:
            fields.append((name, Annotated[str, flag]))
        elif _is_switch(key):
            fields.append((name, Annotated[bool, flag], False))
        else:
            fields.append((name, Annotated[str | None, flag], None))
    return make_dataclass(model.__name__, fields, kw_only=True, namespace={"__doc__": " "})


def given(flags: Any, prefix: str = "") -> dict[str, str]:
    """Return the flags that the user typed, by dotted key."""
    typed = {name: value for name, value in asdict(flags).items() if value not in (None, False)}
    return {prefix + name.replace(DOT, "."): value for name, value in typed.items()}


def judge_settings(flags: Any) -> JudgeSettings:
    return validate(JudgeSettings, given(flags), "flags")


def hardware_of(flags: Any, dry_run: bool) -> dict[str, str]:
    if given(flags) and not dry_run:
        names = ", ".join(f"--{name.replace('_', '-')}" for name in given(flags))
        raise InputError(
            f"{names} has an effect only with --dry-run. A run uses all visible GPUs, or as "
            "many as --processes says."
        )
    return given(flags)


def _keys(model: type[BaseModel]) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in model.model_fields.items():
        table = table_of(field)
        if table in (None, FrameCounts):
            yield name, field
        if table:
            yield from ((f"{name}.{key}", inner) for key, inner in _keys(table))


def _is_switch(key: str) -> bool:
    """A flag such as --no-json-request takes no value."""
    name = key.rpartition(".")[2]
    return name.startswith("no_") or name == "moved"


def _metavar(key: str, field: FieldInfo) -> str | None:
    if _is_switch(key):
        return None
    kind = "command" if key.rpartition(".")[2] == "serve" else type_of(field)
    return kind.upper() if isinstance(kind, str) else f"{{{','.join(kind)}}}"


def _as_typed(value: str | float) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


GenerationFlags: Any = flags_for(GenerationSettings)
LoadingFlags: Any = flags_for(LoadingSettings)
HostingFlags: Any = flags_for(Hosting, "hosted.")
PlannerFlags: Any = flags_for(
    PlannerSettings, "planner.", without=("prompt_file", "votes", "device")
)
HardwareFlags: Any = flags_for(Hardware)
