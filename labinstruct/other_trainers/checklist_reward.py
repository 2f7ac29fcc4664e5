"""The training reward as a function, for any trainer."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.other_trainers.known_tasks import KnownTasks
from labinstruct.other_trainers.rewarder import Rewarder, Rewards, Rollout
from labinstruct.reward.judges import Judge
from labinstruct.reward.judges.settings import DEFAULTS, JudgeSettings
from labinstruct.reward.terms import RewardFunction, RewardSettings
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import validate
from labinstruct.video.clip import BadFrames, NotFinite
from labinstruct.video.sampling import as_video

AnyPath: TypeAlias = str | os.PathLike[str]


class ChecklistReward:
    """A reward function that gives each video the paper's Overall, from 0 to 1. It can be pickled.

    With `data`, a folder of training tasks, a task can be named by its id or its instruction. The
    benchmark's own tasks are refused as `data`, unless `allow_leaks` is true. If `dense` is above
    0, a video whose Overall is 0 gets a reward from -dense to 0 instead, which rises with the
    weighted share of items that it passes. Each verdict is the majority of `votes` answers.
    `cache` is a folder in which answers are kept, so that none is paid for twice.
    """

    def __init__(
        self,
        judge: Judge,
        *,
        data: AnyPath | None = None,
        allow_leaks: bool = False,
        dense: float = 0.0,
        concurrency: int = DEFAULTS.concurrency,
        votes: int = DEFAULTS.votes,
        cache: AnyPath | None = None,
    ) -> None:
        keys = {"model": DEFAULTS.model, "concurrency": concurrency, "votes": votes}
        keys["cache"] = str(Path(cache).expanduser().absolute()) if cache else None
        self._rewarder = Rewarder(
            validate(JudgeSettings, keys, "ChecklistReward"),
            RewardFunction(validate(RewardSettings, {"dense": dense}, "ChecklistReward")),
            KnownTasks.of(Path(data), allow_leaks) if data else KnownTasks([]),
            judge=judge,
        )

    @classmethod
    def from_recipe(
        cls,
        recipe: AnyPath,
        *,
        base_url: str | None = None,
        data: AnyPath | None = None,
        allow_leaks: bool = False,
        cache: AnyPath | None = None,
        out: AnyPath | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """Return the reward that `train` computes with this recipe: a file, or a shipped name.

        No server is started, so a recipe that serves its judge needs `base_url`. `data` replaces
        data.train, and `overrides` replace any values, by dotted key. The folder `out` keeps the
        judge's answers and its usage. Under a spending cap, it is runs/reward by default.
        """
        from labinstruct.other_trainers.recipes import reward_recipe, rewarder_of

        named = {"judge.base_url": base_url, "judge.cache": cache, "data.train": data}
        changes = {**(overrides or {}), **{key: os.fspath(v) for key, v in named.items() if v}}
        if (loaded := reward_recipe(Path(recipe), changes)).judge.is_served:
            raise InputError(
                f"The judge of {recipe} needs a server, and none is started here. Start one for "
                f"{loaded.judge.model}, and pass its URL as base_url."
            )
        reward = cls.__new__(cls)
        reward._rewarder = rewarder_of(loaded, Path(out) if out else None, allow_leaks, bool(data))
        reward._rewarder.settings.identity()  # a wrong judge is found now, and no weights load
        return reward

    def __call__(
        self, tasks: Sequence[Task | str], videos: Sequence[Any], *, fps: float | None = None
    ) -> Rewards:
        """Judge each video against its task, which is a Task, an id or an exact instruction.

        A video is a path, a `decord.VideoReader`, or frames in memory: an array, a tensor or a
        list of PIL images. Frames in memory need `fps`. A bad video fails alone.
        """
        if len(tasks) != len(videos):
            raise InputError(
                f"There are {len(tasks)} tasks and {len(videos)} videos. Pass a task for each."
            )
        found = [t if isinstance(t, Task) else self._rewarder.tasks.find(t) for t in tasks]
        rollouts: list[Rollout | Failure] = []
        malformed = []
        for task, video in zip(found, videos, strict=True):
            try:
                rollouts.append(Rollout(task, as_video(video, fps)))
            except BadFrames as error:
                rollouts.append(Failure.of(error))
                malformed += [] if isinstance(error, NotFinite) else [error]
        if malformed and len(malformed) == len(videos):  # the caller's format is wrong
            raise malformed[0]
        return self._rewarder(rollouts)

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
