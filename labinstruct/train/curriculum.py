"""Which tasks a step trains on."""

from collections.abc import Sequence
from random import Random

import numpy as np

from labinstruct.benchmark.task import Task
from labinstruct.seeds import derive_seed
from labinstruct.train.plan import Plan


def tasks_of_step(tasks: Sequence[Task], count: int, seed: int, step: int) -> list[Task]:
    """Step 1 and its successors go through all tasks, in a new order each time round."""
    places = [divmod(n, len(tasks)) for n in range((step - 1) * count, step * count)]
    orders = {
        epoch: Random(derive_seed(seed, "task order", epoch)).sample(tasks, len(tasks))
        for epoch in {epoch for epoch, _ in places}
    }
    return [orders[epoch][place] for epoch, place in places]


def tasks_of_run(plan: Plan) -> list[Task]:
    """One for each group, without revisits. They are those of one step as long as the run."""
    groups = plan.steps * plan.recipe.rollout.tasks_per_step
    return tasks_of_step(plan.training_tasks, groups, plan.recipe.seed, 1)


class Curriculum:
    """A group that ties teaches nothing, and a task whose group did not is likelier to teach."""

    def __init__(self, plan: Plan) -> None:
        self._tasks, self._recipe = plan.training_tasks, plan.recipe
        self._places = {task.id: place for place, task in enumerate(self._tasks)}
        self.disagreed = np.zeros(len(self._tasks), bool)
        """Of each task's last group. It is saved with a checkpoint."""

    def draw(self, step: int) -> list[Task]:
        seed, settings = self._recipe.seed, self._recipe.rollout
        drawn = tasks_of_step(self._tasks, settings.tasks_per_step, seed, step)
        open_ = [self._tasks[place] for place in self.disagreed.nonzero()[0]]
        count = min(len(open_), int(settings.revisit * len(drawn)))
        return drawn[: len(drawn) - count] + Random(derive_seed(seed, "revisit", step)).sample(
            open_, count
        )

    def note(self, task: Task, disagreed: bool) -> None:
        self.disagreed[self._places[task.id]] = disagreed
