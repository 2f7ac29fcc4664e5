"""What the reward takes from a recipe. None of it needs the recipe's model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labinstruct.data.folder import load_tasks
from labinstruct.data.leaks import Split
from labinstruct.errors import InputError
from labinstruct.files import read_toml
from labinstruct.models.settings import GenerationSettings
from labinstruct.other_trainers.known_tasks import KnownTasks
from labinstruct.other_trainers.rewarder import DEFAULT_OUT, Rewarder
from labinstruct.reward.terms import RewardFunction
from labinstruct.schema import validate
from labinstruct.train.config import Recipe
from labinstruct.train.recipe_file import load_recipe

logger = logging.getLogger(__name__)


def reward_recipe(path: Path, changes: Mapping[str, Any]) -> Recipe:
    if (recipe := load_recipe(path, changes)).reward.shuffle:
        raise InputError(f"{path}: reward.shuffle works only in `labinstruct train`. Remove it.")
    return recipe


def rewarder_of(recipe: Recipe, out: Path | None, allow_leaks: bool, needs_data: bool) -> Rewarder:
    """As in a run, the judge's prompt comes from the test folder."""
    data, folder = Path(recipe.data.train), Path(recipe.data.test)
    test = Split(load_tasks(folder), folder) if folder.exists() else None
    if not test and recipe.judge.kind == "hosted" and not recipe.judge.prompt_file:
        logger.warning(f"{folder} is missing, so the judge has our own prompt and not the paper's.")
    judge = recipe.judge.for_tasks(folder, test.tasks if test else [])
    has_data = needs_data or data.exists()
    tasks = KnownTasks.of(data, allow_leaks, test) if has_data else KnownTasks([])
    out = out or (DEFAULT_OUT if judge.is_capped else None)
    area = stated_videos(recipe).area
    return Rewarder(judge, RewardFunction(recipe.reward), tasks, out and out.absolute(), area)


def stated_videos(recipe: Recipe) -> GenerationSettings:
    """The rollouts' settings, as far as the recipe and its model's generation.toml state them."""
    file = Path(recipe.model.path, "generation.toml")
    own = validate(GenerationSettings, read_toml(file) if file.is_file() else {}, file)
    keys = {"height", "width", "fps", "frames"}
    return GenerationSettings(**recipe.rollout.model_dump(include=keys)).over(own)
