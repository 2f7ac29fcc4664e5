"""The evaluator as a reward function, for any trainer."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.files import require_writable
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges import Judge
from labinstruct.reward.scoring import METRICS, reward, score
from labinstruct.reward.verdicts import Failure
from labinstruct.video.sampling import as_video


@dataclass(frozen=True)
class Rewards:
    """One entry per video, in the order given. A video that was not judged has NaN, never 0."""

    rewards: NDArray[np.float64]
    scores: dict[str, NDArray[np.float64]]
    """The paper's nine figures by name, from 0 to 1."""
    failures: dict[int, str]
    """Why a video was not judged, by its position."""


class ChecklistReward:
    """Turns tasks and videos into the paper's Overall, from 0 to 1.

    With `dense` above 0, videos whose Overall is 0 get from -dense to 0 instead, by how much of
    their checklist they pass. With `votes`, each verdict is the majority of that many answers.
    With `cache`, a folder, no answer is asked for twice.
    """

    def __init__(
        self,
        judge: Judge,
        *,
        dense: float = 0.0,
        concurrency: int = 4,
        votes: int = 1,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        if not 0 <= dense <= 1:
            raise InputError(f"dense is {dense}. Set it from 0 (off) to 1.")
        if votes < 1:
            raise InputError(f"votes is {votes}. Set it to 1 or more.")
        if cache:
            require_writable(Path(cache))
        self._dense = dense
        self._evaluator = partial(
            Evaluator, judge, concurrency, votes, Path(cache) if cache else None
        )

    def __call__(
        self, tasks: Sequence[Task], videos: Sequence[Any], *, fps: float | None = None
    ) -> Rewards:
        """Judge each video against its task.

        A video is a path, a `decord.VideoReader`, or frames in memory: an array, a tensor or a
        list of PIL images. Frames in memory need `fps`.
        """
        if len(tasks) != len(videos):
            raise InputError(
                f"There are {len(tasks)} tasks and {len(videos)} videos. Pass a task for each."
            )
        checked = [as_video(video, fps) for video in videos]  # before any is paid for
        with self._evaluator() as evaluator:
            pending = list(map(evaluator.submit, tasks, checked))
            outcomes = [future.result() for future in pending]

        judged = [None if isinstance(outcome, Failure) else outcome for outcome in outcomes]
        scores = [score(answers) if answers else None for answers in judged]
        return Rewards(
            rewards=np.array([reward(a, self._dense) if a else math.nan for a in judged]),
            scores={
                f: np.array([getattr(s, f) if s else math.nan for s in scores]) for f in METRICS
            },
            failures={i: o.reason for i, o in enumerate(outcomes) if isinstance(o, Failure)},
        )

    def for_trl(
        self,
        tasks: Sequence[Task],
        generate: Callable[[Task, str], Any],
        *,
        fps: float | None = None,
    ) -> Callable[..., list[float | None]]:
        """A reward function for trl's trainers, whose model rewrites the tasks' instructions.

        `generate` makes a video from a task and a rewritten instruction. The data set needs a
        `task_id` column. A video that was not judged gives None.
        """
        by_id = {task.id: task for task in tasks}

        def checklist(  # trl logs a reward under its function's name
            completions: Sequence[Any], task_id: Sequence[str] = (), **_: Any
        ) -> list[float | None]:
            if len(task_id) != len(completions) or not by_id.keys() >= set(task_id):
                raise InputError("The data set needs a task_id column, with these tasks' ids.")
            own = [by_id[id_] for id_ in task_id]
            texts = (c if isinstance(c, str) else c[-1]["content"] for c in completions)
            videos = [generate(task, text.strip()) for task, text in zip(own, texts, strict=True)]
            rewards = self(own, videos, fps=fps).rewards.tolist()
            return [None if math.isnan(value) else value for value in rewards]

        return checklist
