"""Simulate how long a run's work takes on several GPUs, including their waiting for each other."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

from labinstruct.data.task import Task
from labinstruct.distributed.world import Job, schedule, video_cost
from labinstruct.estimate.workload import evaluations_of
from labinstruct.models.settings import GenerationSettings, StepwiseSettings
from labinstruct.train.curriculum import tasks_of_step
from labinstruct.train.plan import Plan

SIMULATED_STEPS = 100


class Piece(NamedTuple):
    """One job of a group, as the trainer distributes it."""

    duration: float
    """In FLOPs or in seconds."""
    batch_size: int = 1
    passes: Hashable = None


@dataclass(frozen=True)
class GroupPieces:
    start: Piece
    batches: Sequence[Piece]
    """The sampling and decoding of each batch of videos."""
    examples: Sequence[Piece]


@dataclass(frozen=True)
class Schedule:
    gpus: int
    sharded: bool = False

    def step(self, plan: Plan, pieces: Callable[[Task], GroupPieces]) -> float:
        """Return the mean duration of a step's rollouts and updates, if no group ties."""
        recipe, durations = plan.recipe, []
        updates = recipe.train.updates_per_step

        def duration(
            tasks: Sequence[Task], part: Callable[[GroupPieces], Sequence[Piece]]
        ) -> float:
            work = [(task, piece) for task in tasks for piece in part(pieces(task))]
            return self._duration(work, recipe.rollout)

        for step in range(1, min(plan.steps, SIMULATED_STEPS) + 1):
            count = recipe.rollout.tasks_per_step
            tasks = tasks_of_step(plan.training_tasks, count, recipe.seed, step)
            sampling = duration(tasks, lambda g: [g.start]) + duration(tasks, lambda g: g.batches)
            updating = sum(
                duration(tasks[n::updates], lambda g: g.examples) for n in range(updates)
            )
            durations.append(sampling + updating)
        return fmean(durations)

    def evaluations(self, plan: Plan, duration: Callable[[str, Task], float]) -> float:
        """Return the time of all evaluations. `duration` takes the recipe's table and a task."""
        return sum(
            count * self.videos(each.tasks, each.settings, partial(duration, each.table))
            for each, count in evaluations_of(plan)
        )

    def videos(
        self, tasks: Sequence[Task], video: StepwiseSettings, duration: Callable[[Task], float]
    ) -> float:
        """Return the time that it takes to generate one video for each of `tasks`."""
        work = [(task, Piece(duration(task), passes=video.clips_of(task))) for task in tasks]
        return self._duration(work, video)

    def _duration(self, work: Sequence[tuple[Task, Piece]], video: GenerationSettings) -> float:
        """Return the time until the last GPU has finished."""
        jobs = [
            Job((), piece.batch_size * video_cost(video.frames_of(task)), piece.passes, piece)
            for task, piece in work
        ]
        queues: list[list[float]] = [
            [jobs[turn.item].item.duration for turn in queue]
            for queue in schedule(jobs, self.gpus, self.sharded)
        ]
        if self.sharded:
            return sum(max(turn) for turn in zip(*queues, strict=True))
        return max(sum(queue) for queue in queues)
