"""A trial of a W&B sweep: `wandb agent` names it in the environment, and passes its keys."""

import ast
import os
from pathlib import Path

from labinstruct.schema import flatten


def trial_id() -> str | None:
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def trial_folder(out: Path | None) -> Path | None:
    """All trials get the same command, so each goes to a folder of its own within `out`."""
    if not (trial := trial_id()) or (out and out.name == trial):
        return out
    return (out or Path("runs", os.environ["WANDB_SWEEP_ID"])) / trial


def trial_keys() -> dict[str, str]:
    """The recipe records the sweep's project, so that a trial can be resumed without the agent."""
    found = {
        f"wandb.{key}": os.environ.get(f"WANDB_{key.upper()}") for key in ("project", "entity")
    }
    return {key: value for key, value in found.items() if value and trial_id()}


def as_typed(argument: str) -> list[str]:
    """Spell a flag as a user would. The agent prints lists, tables and None as Python does."""
    name, _, text = argument.partition("=")
    if not (trial_id() and name.startswith("--") and (text == "None" or text[:1] in ("[", "{"))):
        return [argument]
    try:
        values = flatten({name: ast.literal_eval(text)})
    except (ValueError, SyntaxError):  # it is a text that begins with a bracket
        return [argument]
    lists = {key: each if isinstance(each, list) else [each] for key, each in values.items()}
    return [f"{k}={','.join(str(v) for v in each if v is not None)}" for k, each in lists.items()]
