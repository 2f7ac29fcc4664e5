"""A trial of a W&B sweep: `wandb agent` names it in the environment, and passes its keys."""

import ast
import os
from collections.abc import Mapping
from pathlib import Path

from labinstruct.schema import flatten

UNSET = "<unset>"  # the parser takes the word None for a flag that was not given


def trial_id() -> str | None:
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def trial_folder(out: Path | None) -> Path | None:
    """All trials get the same command, so each goes to a folder of its own within `out`."""
    if not (trial := trial_id()) or (out and out.name == trial):
        return out
    return (out or Path("runs", os.environ["WANDB_SWEEP_ID"])) / trial


def trial_keys(flags: Mapping[str, str]) -> dict[str, str | None]:
    """The recipe records the sweep's project, so that a trial can be resumed without the agent."""
    keys = {key: None if value == UNSET else value for key, value in flags.items()}
    for name in ("project", "entity"):
        if trial_id() and (value := os.environ.get(f"WANDB_{name.upper()}")):
            keys[f"wandb.{name}"] = value
    return keys


def as_typed(argument: str) -> list[str]:
    """Spell a flag as a user would. The agent prints lists, tables and None as Python does."""
    name, _, text = argument.partition("=")
    if not (trial_id() and name.startswith("--") and (text == "None" or text[:1] in ("[", "{"))):
        return [argument]
    try:
        values = flatten({name: ast.literal_eval(text)})
    except (ValueError, SyntaxError):  # it is a text that begins with a bracket
        return [argument]
    return [
        f"{key}={','.join(map(str, v)) if isinstance(v, list) else UNSET if v is None else v}"
        for key, v in values.items()
    ]
