"""Simulate how long a run's work takes on several GPUs, including their waiting for each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from labinstruct.benchmark.task import Task
from labinstruct.distributed.world import balance
from labinstruct.models.settings import GenerationSettings
from labinstruct.train.curriculum import tasks_of_step
from labinstruct.train.plan import Plan

SIMULATED_STEPS = 100

BlockCosts: TypeAlias = NDArray[np.float64]
"""The cost of some work in FLOPs or in seconds, split at the start of each transformer block."""
Cost: TypeAlias = Callable[[Task], BlockCosts]


@dataclass(frozen=True)
class Schedule:
    gpus: int
    sharded: bool = False

    def step(self, plan: Plan, rollouts: Cost, update: Cost) -> tuple[float, float]:
        """Return the mean durations of a step's rollouts and of its updates, if no group ties."""
        recipe, durations = plan.recipe, []
        updates = recipe.train.updates_per_step
        for step in range(1, min(plan.steps, SIMULATED_STEPS) + 1):
            count = recipe.rollout.tasks_per_step
            tasks = tasks_of_step(plan.training_tasks, count, recipe.seed, step)
            assigned = self._assign(tasks, recipe.rollout, updates)
            updating = sum(self._duration(assigned[n::updates], update) for n in range(updates))
            durations.append((self._duration(assigned, rollouts), updating))
        rolling_out, updating = map(fmean, zip(*durations, strict=True))
        return rolling_out, updating

    def evaluation(
        self, splits: Sequence[Sequence[Task]], video: GenerationSettings, cost: Cost
    ) -> float:
        """Return the time that it takes to generate one video of every task."""
        return self._duration(
            [each for tasks in splits for each in self._assign(tasks, video)], cost
        )

    def _assign(
        self, tasks: Sequence[Task], video: GenerationSettings, phases: int = 1
    ) -> list[tuple[Task, int]]:
        owners = balance(list(map(video.frames_of, tasks)), self.gpus, phases)
        return list(zip(tasks, owners, strict=True))

    def _duration(self, assigned: Sequence[tuple[Task, int]], cost: Cost) -> float:
        """Return the time until the last GPU has finished."""
        queues = [[cost(task) for task, owner in assigned if owner == n] for n in range(self.gpus)]
        if not self.sharded:
            return float(max(sum(work.sum() for work in queue) for queue in queues))
        # With sharding, every block is a barrier, and all tasks have the same number of blocks.
        turns = ([work for work in turn if work is not None] for turn in zip_longest(*queues))
        return float(sum(np.maximum.reduce(turn).sum() for turn in turns))
