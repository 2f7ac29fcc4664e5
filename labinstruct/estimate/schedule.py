"""Simulate how long a run's work takes on several GPUs, including their waiting for each other."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

from labinstruct.data.task import Task
from labinstruct.distributed.world import Job, schedule, video_cost
from labinstruct.estimate.compute_cost import Overlap
from labinstruct.estimate.workload import evaluations_of, part_of
from labinstruct.models.settings import StepwiseSettings
from labinstruct.train.branching import prefix_length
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
    prefix: Piece
    """The encoding, sampling and decoding of one segment of the group's prefix."""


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
            return self._duration(work, recipe.rollout.clip_frames)

        for step in range(1, min(plan.steps, SIMULATED_STEPS) + 1):
            count = recipe.rollout.tasks_per_step
            tasks = tasks_of_step(plan.training_tasks, count, recipe.seed, step)
            sampling = duration(tasks, lambda g: [g.start]) + duration(tasks, lambda g: g.batches)
            lengths = [(t, prefix_length(recipe, t, step, slot)) for slot, t in enumerate(tasks)]
            for depth in range(max(length for _, length in lengths)):
                sampling += duration([t for t, n in lengths if n > depth], lambda g: [g.prefix])
            updating = sum(
                duration(tasks[n::updates], lambda g: g.examples) for n in range(updates)
            )
            durations.append(sampling + updating)
        return fmean(durations)

    def evaluations(self, plan: Plan, hours: Callable[[str, Task], float]) -> dict[str, Overlap]:
        """Return their hours, by the part of the judge's usage. `hours` takes a recipe's table."""
        by_part: dict[str, Overlap] = {}
        for each, count in evaluations_of(plan):
            once = self.videos(each.tasks, each.settings, partial(hours, each.table))
            so_far, waits = by_part.get(part_of(each), (0, 0))
            by_part[part_of(each)] = Overlap(so_far + count * once, waits + count)
        return by_part

    def videos(
        self, tasks: Sequence[Task], video: StepwiseSettings, duration: Callable[[Task], float]
    ) -> float:
        """Return the time that it takes to generate one video for each of `tasks`."""
        work = [(task, Piece(duration(task), passes=video.clips_of(task))) for task in tasks]
        return self._duration(work, video.frames_of)

    def _duration(self, work: Sequence[tuple[Task, Piece]], frames: Callable[[Task], int]) -> float:
        """Return the time until the last GPU has finished."""
        jobs = [
            Job((), piece.batch_size * video_cost(frames(task)), piece.passes, piece)
            for task, piece in work
        ]
        queues: list[list[float]] = [
            [jobs[turn.item].item.duration for turn in queue]
            for queue in schedule(jobs, self.gpus, self.sharded)
        ]
        if self.sharded:
            return sum(max(turn) for turn in zip(*queues, strict=True))
        return max(sum(queue) for queue in queues)
