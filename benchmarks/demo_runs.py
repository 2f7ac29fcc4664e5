"""Training runs on the base model and data that `labinstruct demo` has left in a folder."""

import json
from pathlib import Path
from typing import Any

import torch

from labinstruct.train import train

Changes = dict[str, Any]


def train_on(demo: Path, out: Path, changes: Changes) -> list[dict[str, float]]:
    """Train or resume with these changes to the demo's recipe, and return the rows of metrics."""
    torch.set_num_threads(1)
    train(demo / "recipe.toml", out=out, overrides={"wandb.mode": "disabled"} | changes)
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
