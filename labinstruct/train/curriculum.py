"""Which tasks a step trains on."""

from collections.abc import Sequence
from random import Random

import numpy as np

from labinstruct.data.task import Task
from labinstruct.seeds import derive_seed
from labinstruct.train.plan import Plan


def tasks_of_step(tasks: Sequence[Task], count: int, seed: int, step: int) -> list[Task]:
    """The steps go through all tasks in turn, in a new random order in each epoch."""
    places = [divmod(n, len(tasks)) for n in range((step - 1) * count, step * count)]
    orders = {
        epoch: Random(derive_seed(seed, "task order", epoch)).sample(tasks, len(tasks))
        for epoch in {epoch for epoch, _ in places}
    }
    return [orders[epoch][place] for epoch, place in places]


def tasks_of_run(plan: Plan) -> list[Task]:
    """Return the task of every group of the run, as it would be without revisits."""
    groups = plan.steps * plan.recipe.rollout.tasks_per_step
    return tasks_of_step(plan.training_tasks, groups, plan.recipe.seed, 1)


class Curriculum:
    """A group that ties has no gradient, so tasks whose last group did not tie may be revisited."""

    def __init__(self, plan: Plan) -> None:
        self._tasks, self._recipe = plan.training_tasks, plan.recipe
        self._positions = {task.id: position for position, task in enumerate(self._tasks)}
        self.had_signal = np.zeros(len(self._tasks), bool)
        """Whether each task's last group had unequal rewards. A checkpoint saves it."""

    def draw(self, step: int) -> list[Task]:
        seed, settings = self._recipe.seed, self._recipe.rollout
        tasks = tasks_of_step(self._tasks, settings.tasks_per_step, seed, step)
        candidates = [self._tasks[position] for position in self.had_signal.nonzero()[0]]
        count = min(len(candidates), int(settings.revisit * len(tasks)))
        revisits = Random(derive_seed(seed, "revisit", step)).sample(candidates, count)
        return tasks[: len(tasks) - count] + revisits

    def record(self, tasks: Sequence[Task], had_signal: Sequence[bool]) -> None:
        for task, signal in zip(tasks, had_signal, strict=True):
            self.had_signal[self._positions[task.id]] = signal
