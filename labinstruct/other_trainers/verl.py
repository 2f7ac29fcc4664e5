"""The reward function of verl-omni."""

import threading
from functools import cache
from typing import Any

from labinstruct.errors import RunStopped
from labinstruct.other_trainers.checklist_reward import ChecklistReward

RECIPE_KEYS = ("base_url", "data", "allow_leaks", "cache", "out")

_reward_of = cache(ChecklistReward.from_recipe)
_loading = threading.Lock()


def compute_score(
    data_source: str,
    solution_image: Any,
    ground_truth: str,
    extra_info: Any = None,
    *,
    recipe: str,
    fps: float,
    **kwargs: Any,
) -> dict[str, float]:
    """Give one video the reward of `recipe`. `ground_truth` is its task's id or instruction.

    `base_url`, `data`, `allow_leaks`, `cache` and `out` go to `ChecklistReward.from_recipe`. A
    video without a reward raises RunStopped, since verl-omni cannot leave one out of its group.
    """
    with _loading:
        reward = _reward_of(recipe, **{key: kwargs[key] for key in RECIPE_KEYS if key in kwargs})
    result = reward([ground_truth], [solution_image], fps=fps)
    if result.failures:
        raise RunStopped(f"A video of {ground_truth!r:.200} has no reward: {result.failures[0]}")
    return {"score": result.rewards.item()} | {k: v.item() for k, v in result.scores.items()}
