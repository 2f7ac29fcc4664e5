"""Training runs on the base model and data that `labinstruct demo` has left in a folder."""

import json
from pathlib import Path
from typing import Any

import torch

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.reward.judges import Judge
from labinstruct.sim import SimJudge
from labinstruct.train.plan import Plan
from labinstruct.train.recipe_file import load_recipe
from labinstruct.train.setup import train

Changes = dict[str, Any]
SIM = SimJudge()


def train_on(demo: Path, out: Path, changes: Changes, judge: Judge = SIM) -> list[dict[str, float]]:
    """Train or resume with these changes to the demo's recipe. Returns the rows of metrics."""
    torch.set_num_threads(1)
    recipe = load_recipe(demo / "recipe.toml", {"wandb.mode": "disabled"} | changes)
    train(Plan.of(recipe, out), judge, TorchWorld(torch.device("cpu")))
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
