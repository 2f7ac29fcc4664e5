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

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import require_writable
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges import Judge
from labinstruct.reward.judges.settings import DEFAULTS, JudgeSettings
from labinstruct.reward.scoring import METRICS, reward, score
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import validate
from labinstruct.video.sampling import as_video


@dataclass(frozen=True)
class Rewards:
    """Each array has one entry per video, in order. An unjudged video has NaN, never 0."""

    rewards: NDArray[np.float64]
    """A video that the judge refused gets the lowest reward of its task's other videos."""
    scores: dict[str, NDArray[np.float64]]
    """The paper's nine metrics by name, each from 0 to 1."""
    failures: dict[int, str]
    """The reason why a video was not judged, by the video's index."""


class ChecklistReward:
    """A reward function that gives each video the paper's Overall, from 0 to 1.

    If `dense` is above 0, a video whose Overall is 0 gets a reward from -dense to 0 instead,
    which rises with the weighted share of items that it passes. Each verdict is the majority of
    `votes` answers. `cache` is a folder in which answers are kept, so that none is paid for twice.
    """

    def __init__(
        self,
        judge: Judge,
        *,
        dense: float = 0.0,
        concurrency: int = DEFAULTS.concurrency,
        votes: int = DEFAULTS.votes,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        if not 0 <= dense <= 1:
            raise InputError(f"dense is {dense}. Set it from 0 (off) to 1.")
        keys = {"model": DEFAULTS.model, "concurrency": concurrency, "votes": votes}
        validate(JudgeSettings, keys, "ChecklistReward")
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
        checked = [as_video(video, fps) for video in videos]  # before any request is paid for
        with self._evaluator() as evaluator:
            pending = list(map(evaluator.submit, tasks, checked))
            outcomes = [future.result() for future in pending]

        judged = [None if isinstance(outcome, Failure) else outcome for outcome in outcomes]
        scores = [score(answers) if answers else None for answers in judged]
        rewards = np.array([reward(a, self._dense) if a else math.nan for a in judged])
        for index, outcome in enumerate(outcomes):
            # If it were left out, a model could escape a low reward by provoking a refusal.
            if isinstance(outcome, Failure) and outcome.is_refusal:
                group = [task.id == tasks[index].id for task in tasks]
                rewards[index] = np.fmin.reduce(rewards[group])
        return Rewards(
            rewards=rewards,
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
        """Return a reward function for a trl trainer whose model rewrites task instructions.

        `generate` makes a video from a task and a rewritten instruction. The data set needs a
        `task_id` column. A video that was not judged gives None.
        """
        by_id = {task.id: task for task in tasks}

        def checklist(  # trl logs a reward under its function's name
            completions: Sequence[Any], task_id: Sequence[str] = (), **_: Any
        ) -> list[float | None]:
            if len(task_id) != len(completions) or not by_id.keys() >= set(task_id):
                raise InputError(
                    "The data set needs a task_id column that holds the ids of `tasks`."
                )
            batch = [by_id[id_] for id_ in task_id]
            texts = (c if isinstance(c, str) else c[-1]["content"] for c in completions)
            videos = [generate(task, text.strip()) for task, text in zip(batch, texts, strict=True)]
            rewards = self(batch, videos, fps=fps).rewards.tolist()
            return [None if math.isnan(value) else value for value in rewards]

        return checklist
