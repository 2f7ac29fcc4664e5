"""Lay out the demo's folder: the lab's data, its base model, and the recipes that join them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labinstruct.errors import InputError
from labinstruct.eval.scores import Scores
from labinstruct.evaluating import evaluate
from labinstruct.files import check_format, locked, read_json, write_json
from labinstruct.sim.data import SPLITS, write_data
from labinstruct.sim.labs import EASY, Lab
from labinstruct.train.config import Recipe
from labinstruct.train.recipe_file import load_recipe

logger = logging.getLogger(__name__)

FORMAT = 1
TEACHER_KEYS = {"eval.limit": 64}  # stepwise videos are slow, and the student gets all of test


def prepare_demo(
    out: Path, seed: int, changes: Mapping[str, str], lab: Lab = EASY
) -> dict[str, Any]:
    """Build the data and the base model if they are missing. Return the recipe's overrides."""
    base, data = out.resolve() / "base", out.resolve() / "data"
    paths = {f"data.{split}": str(data / split) for split in SPLITS} | {"model.path": str(base)}
    overrides = {"seed": seed, **paths, **changes}
    load_recipe(lab.recipe, overrides)  # a wrong flag is refused before the minutes of building

    import torch

    from labinstruct.sim.pretraining import build_base_model

    # More threads only slow networks this small, and make results depend on the machine's size.
    torch.set_num_threads(1)
    with locked(out):
        _claim(out, seed, lab)
        if not data.exists():
            write_data(data, seed, lab)
        if not base.exists():
            logger.info("Training a tiny Wan model on faulty demonstrations. This takes minutes.")
            build_base_model(base, seed, lab)
    return overrides


def evaluate_teacher(recipe: Recipe, adapter: Path, out: Path, limit: int | None = None) -> Scores:
    """Make a video of each training task in the way of the rollouts, for a student to learn."""
    sampling = recipe.rollout.of_videos() | {"stepwise": recipe.rollout.stepwise}
    return evaluate(
        model=recipe.model.path,
        lora=adapter,
        data=recipe.data.train,
        judge=recipe.judge.model,
        out=out,
        overrides=sampling | {"limit": limit, "allow_leaks": True, "judge.concurrency": 1},
    )


def student_keys(adapter: Path, evaluation: Path) -> dict[str, Any]:
    """Return the overrides that turn the teacher's recipe into that of its student."""
    return {
        "lora.init": str(adapter),
        "data.clips": str(evaluation),
        "rollout.tasks_per_step": 16,
        "train.objective": "sft",
        "train.rounds": 2,
        "train.steps_per_round": 46,
        "train.updates_per_step": 2,
        "eval.stepwise": False,
        "eval.test_every": 2,
    }


def _claim(out: Path, seed: int, lab: Lab) -> None:
    """A model built for one seed may have seen the held-out benches of another."""
    mark = out / "demo.json"
    if not mark.exists():
        ours = ("base", "data", "run.json", "recipe.toml", "metrics.jsonl", "checkpoints")
        if taken := [name for name in (*ours, "report.html") if (out / name).exists()]:
            raise InputError(f"{out} already holds {', '.join(taken)}. Choose another --out.")
        write_json(mark, {"format": FORMAT, "seed": seed, "lab": lab.name})
    earlier = read_json(mark)
    check_format(mark, earlier["format"], FORMAT)
    if (name := earlier.get("lab", EASY.name)) != lab.name:
        raise InputError(f"{out} holds the demo of the {name} lab. Choose another --out.")
    if earlier["seed"] != seed:
        raise InputError(f"{out} holds the demo of seed {earlier['seed']}. Choose another --out.")
