"""How long several GPUs take over a run's work, with the waiting that its dealing causes."""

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

Stretches: TypeAlias = NDArray[np.float64]
"""A piece of work, cut at the start of each transformer block. In FLOPs or in seconds."""
Cost: TypeAlias = Callable[[Task], Stretches]


@dataclass(frozen=True)
class Schedule:
    gpus: int
    sharded: bool = False

    def step(self, plan: Plan, rollouts: Cost, update: Cost) -> tuple[float, float]:
        """The mean length of a step's rollouts and of its updates, if no group ties."""
        recipe, lengths = plan.recipe, []
        updates = recipe.train.updates_per_step
        for step in range(1, min(plan.steps, SIMULATED_STEPS) + 1):
            count = recipe.rollout.tasks_per_step
            tasks = tasks_of_step(plan.training_tasks, count, recipe.seed, step)
            dealt = self._deal(tasks, recipe.rollout, updates)
            updating = sum(self._length(dealt[n::updates], update) for n in range(updates))
            lengths.append((self._length(dealt, rollouts), updating))
        rolling_out, updating = map(fmean, zip(*lengths, strict=True))
        return rolling_out, updating

    def evaluation(
        self, splits: Sequence[Sequence[Task]], video: GenerationSettings, cost: Cost
    ) -> float:
        """The length of one sample of every task."""
        return self._length([each for tasks in splits for each in self._deal(tasks, video)], cost)

    def _deal(
        self, tasks: Sequence[Task], video: GenerationSettings, phases: int = 1
    ) -> list[tuple[Task, int]]:
        owners = balance(list(map(video.frames_of, tasks)), self.gpus, phases)
        return list(zip(tasks, owners, strict=True))

    def _length(self, dealt: Sequence[tuple[Task, int]], cost: Cost) -> float:
        """Until the last GPU has finished."""
        queues = [[cost(task) for task, owner in dealt if owner == n] for n in range(self.gpus)]
        if not self.sharded:
            return float(max(sum(work.sum() for work in queue) for queue in queues))
        # Every block is a barrier. All tasks have as many blocks, so the GPUs keep in step.
        turns = ([work for work in turn if work is not None] for turn in zip_longest(*queues))
        return float(sum(np.maximum.reduce(turn).sum() for turn in turns))
