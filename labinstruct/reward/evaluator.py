"""From a video to its verdicts. Training, the leaderboard and `ChecklistReward` all come here."""

import logging
import os
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self, TypeAlias

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError, RunStopped
from labinstruct.liveness import note_progress
from labinstruct.llm.meter import Meter
from labinstruct.reward.cache import VerdictCache, cache_keys
from labinstruct.reward.judges import Judge
from labinstruct.reward.judges.custom import guarded
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.reward.verdicts import Answer, Failure, JudgeError, majority
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import Frames, Video, sample

logger = logging.getLogger(__name__)

Outcome: TypeAlias = list[Answer] | Failure


class Evaluator:
    """Samples and judges videos in the background. Use it in a `with` block."""

    def __init__(
        self,
        judge: Judge,
        concurrency: int,
        votes: int = 1,
        cache: Path | None = None,
        meter: Meter | None = None,
    ) -> None:
        """`meter` is the one that the judge's requests pass, if any."""
        self.judge = guarded(judge)
        self.identity = judge.identity.model_copy(update={"votes": votes})
        self.meter = meter or Meter()
        self._cache = VerdictCache(cache) if cache else None
        self._seats = threading.Semaphore(concurrency)
        # The extra threads sample the next videos while the judge has these.
        ahead = min(concurrency, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(concurrency + ahead, thread_name_prefix="judge")
        self._stopped: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Answers in flight are paid for, so they are awaited. Nothing more is asked."""
        self._stop(CancelledError())
        if kind and issubclass(kind, KeyboardInterrupt):
            logger.info("Waiting for the answers in flight, to save them.")
        self._pool.shutdown(cancel_futures=True)

    def submit(
        self, task: Task, video: Video, save_to: Path | None = None, afresh: bool = False
    ) -> Future[Outcome]:
        """With `save_to`, verdicts are kept in that file, and reused while they still apply.

        With `afresh`, the cache is neither read nor written.
        """
        if self._stopped:
            raise self._stopped
        file = VerdictFile(save_to, task) if save_to else None
        return self._pool.submit(self._evaluate, task, video, file, afresh)

    def ask(self, task: Task, frames: Frames) -> list[Answer]:
        """Once, past the cache. Raises JudgeError."""
        with self._seats:
            if self._stopped:
                raise self._stopped
            try:
                answers = self.judge.answer(task, frames)
            except (InputError, RunStopped) as reason:  # a wrong key is wrong for every video
                self._stop(reason)
                raise
            finally:
                note_progress()
        return answers

    def _evaluate(
        self, task: Task, video: Video, file: VerdictFile | None, afresh: bool
    ) -> Outcome:
        try:
            frames = sample(video)
            if file and (earlier := file.answers_of(self.identity, frames)):
                return earlier
            keys = cache_keys(self.identity, task, frames, self.identity.votes)
            answers = majority([self._vote(key, task, frames, afresh) for key in keys])
        except (VideoError, JudgeError) as error:
            failure = Failure.of(error)
            if file:
                file.write_failure(failure)
            return failure
        if file:
            file.write(answers, self.identity, frames)
        return answers

    def _vote(self, key: str, task: Task, frames: Frames, afresh: bool) -> list[Answer]:
        ask = partial(self.ask, task, frames)
        return self._cache.read_or_ask(key, task, ask) if self._cache and not afresh else ask()

    def _stop(self, reason: Exception) -> None:
        self._stopped = self._stopped or reason
        self.meter.stop(reason)
