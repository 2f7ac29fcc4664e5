"""A reward term of your own. To use it, add this table to a recipe:

    [[reward.terms]]
    function = "../examples/my_rewards.py:steady"  # relative to the recipe
    weight = 0.2

docs/extending.md describes the arguments.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from labinstruct import Task
from labinstruct.reward import Answer


def steady(task: Task, video: NDArray[np.uint8], answers: Sequence[Answer]) -> float:
    """Reward a camera that stays still. Return 1 if the background never changes, down to 0.

    The top eighth of the picture stands for the background, so that work on the bench is free.
    """
    _, height, _, _ = video.shape
    background = video[:, : height // 8].astype(np.float32) / 255
    return 1 - float(np.abs(background - background[0]).mean())
