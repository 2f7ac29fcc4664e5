"""Compute the training reward of batches of videos, for callers in any thread or process."""

import math
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from labinstruct.data.task import Task
from labinstruct.files import require_writable
from labinstruct.llm.meter import Meter
from labinstruct.other_trainers.known_tasks import KnownTasks
from labinstruct.reward.evaluator import Evaluator, Outcome
from labinstruct.reward.judges import Judge
from labinstruct.reward.judges.settings import USAGE_FOLDER, JudgeSettings
from labinstruct.reward.scoring import METRICS, score
from labinstruct.reward.terms import Reward, RewardFunction, refusals_last
from labinstruct.reward.verdicts import Failure
from labinstruct.video.clip import Clip
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import Video, read_pixels

DEFAULT_OUT = Path("runs/reward")


class Rollout(NamedTuple):
    task: Task
    video: Video
    size: tuple[int, int] | None = None
    """The width and height of frames that have been encoded as `video`."""


@dataclass(frozen=True)
class Rewards:
    """Each array has one entry per video, in order. An unjudged video has NaN, never 0."""

    rewards: NDArray[np.float64]
    """A video that the judge refused gets the lowest reward of its task's other videos."""
    scores: dict[str, NDArray[np.float64]]
    """The paper's nine metrics by name, each from 0 to 1."""
    failures: dict[int, str]
    """The reason why a video has no reward of its own, by the video's index."""
    terms: dict[str, NDArray[np.float64]]
    """The terms of the reward before weighting, by name."""


@dataclass
class Rewarder:
    settings: JudgeSettings
    function: RewardFunction
    tasks: KnownTasks
    out: Path | None = None
    """The folder of the judge's answers and usage."""
    area: int = 0
    """The pixels in a frame of the recipe's rollouts."""
    judge: Judge | None = None
    """A caller's own judge. Otherwise each process creates the one that `settings` describe."""

    def __post_init__(self) -> None:
        has_cache = self.out or self.settings.cache
        self._cache = self.settings.cache_folder(self.out or Path()) if has_cache else None
        if self._cache:
            require_writable(self._cache)
        self._opening, self._one_term_at_a_time = threading.Lock(), threading.Lock()
        self._pid = self._callers = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Rewarder, tuple(getattr(self, field.name) for field in fields(self))

    @contextmanager
    def evaluator(self) -> Iterator[Evaluator]:
        """Calls that overlap share one evaluator, so that the judge's limits hold over them all."""
        with self._opening:
            if self._pid != os.getpid():  # a forked copy must not write to its parent's usage file
                self._make_evaluator = self._open_judge()
                self._pid, self._callers = os.getpid(), 0
            if not self._callers:
                self._evaluator = self._make_evaluator()
            self._callers += 1
        try:
            yield self._evaluator
        finally:
            with self._opening:
                self._callers -= 1
                if not self._callers:
                    self._evaluator.__exit__(*sys.exc_info())

    def __call__(self, rollouts: Iterable[Rollout | Failure]) -> Rewards:
        """Judge each rollout as soon as it is there. The videos of one task are a group."""
        with self.evaluator() as evaluator:
            pending = [
                each if isinstance(each, Failure) else (each, evaluator.submit(*each[:2]))
                for each in rollouts
            ]
            rewards = [
                each if isinstance(each, Failure) else self._reward(*each) for each in pending
            ]

        scores, groups = {}, defaultdict(list)
        for index, each in enumerate(pending):
            if not isinstance(each, Failure):
                groups[each[0].task.id].append(index)
                if not isinstance(answers := each[1].result(), Failure):
                    scores[index] = vars(score(answers))
        failures = {n: each.reason for n, each in enumerate(rewards) if isinstance(each, Failure)}
        known: dict[int, Reward] = {}
        for group in groups.values():
            pairs = zip(group, refusals_last([rewards[n] for n in group]), strict=True)
            known |= {n: reward for n, reward in pairs if isinstance(reward, Reward)}

        def column(values: dict[int, float]) -> NDArray[np.float64]:
            return np.array([values.get(n, math.nan) for n in range(len(rewards))], np.float64)

        return Rewards(
            column({n: reward.total for n, reward in known.items()}),
            {name: column({n: each[name] for n, each in scores.items()}) for name in METRICS},
            failures,
            {t: column({n: r.terms[t] for n, r in known.items()}) for t in self.function.weights},
        )

    def _reward(self, rollout: Rollout, verdicts: Future[Outcome]) -> Reward | Failure:
        task, video, size = rollout
        if isinstance(answers := verdicts.result(), Failure):
            return answers
        if isinstance(video, Clip):
            size = video.pixels.shape[2], video.pixels.shape[1]
        try:
            with self._one_term_at_a_time:
                return self.function(task, partial(read_pixels, video, size, self.area), answers)
        except VideoError as error:
            return Failure.of(error)

    def _open_judge(self) -> Callable[[], Evaluator]:
        settings = self.settings
        limits = (settings.concurrency, settings.votes, self._cache)
        if self.judge is not None:
            return partial(Evaluator, self.judge, *limits)
        identity = settings.identity(judge := settings.open())
        meter = Meter(settings, self.out and self.out / USAGE_FOLDER)
        return lambda: Evaluator(judge, *limits, meter.resumed(), identity)
