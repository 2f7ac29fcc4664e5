"""Turn a video into verdicts. Training, evaluation and `ChecklistReward` all use this module."""

import logging
import os
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self, TypeAlias

from labinstruct.data.task import Task
from labinstruct.errors import InputError, RunStopped
from labinstruct.liveness import note_progress
from labinstruct.llm.meter import Meter
from labinstruct.reward.cache import Key, VerdictCache, cache_keys
from labinstruct.reward.judges import Identity, Judge, Metered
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
        identity: Identity | None = None,
        has_begun: bool = False,
    ) -> None:
        """A judge that makes paid requests reports them to `meter`, until the block ends.

        `identity` is for a caller who knows more about the judge than the judge does. If work
        `has_begun`, a move is from that work's server, and not from another in the cache.
        """
        self.judge = guarded(judge)
        self.identity = (identity or self.judge.identity).model_copy(update={"votes": votes})
        self._cached_as = self.identity.in_place if has_begun else self.identity
        self.meter = meter or Meter()
        self._metered = self.judge if meter and isinstance(self.judge, Metered) else None
        if self._metered:
            self._metered.report_to(self.meter)
        self._cache = VerdictCache(cache) if cache else None
        self._slots = threading.Semaphore(concurrency)
        # The extra threads sample frames from the next videos while the judge is busy.
        samplers = min(concurrency, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(concurrency + samplers, thread_name_prefix="judge")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Send no more requests, but wait for those in flight, because they are paid for."""
        self.meter.stop(CancelledError())
        if kind and issubclass(kind, KeyboardInterrupt):
            logger.info("Waiting for the answers in flight, to save them.")
        self._pool.shutdown(cancel_futures=True)
        if self._metered:
            self._metered.report_to(Meter())  # a stopped meter would refuse the judge's next user
        if not kind or issubclass(kind, OSError):  # the error of a full disk has no path
            self.meter.raise_if_write_failed()

    def submit(
        self, task: Task, video: Video, save_to: Path | None = None, afresh: bool = False
    ) -> Future[Outcome]:
        """Start judging a video. The future holds its answers or a Failure.

        With `save_to`, the verdicts are written to that file, and are reused as long as the judge,
        the checklist and the frames stay the same. With `afresh`, the cache is not used.
        """
        self.meter.raise_if_stopped()
        file = VerdictFile(save_to, task) if save_to else None
        return self._pool.submit(self._evaluate, task, video, file, afresh)

    def ask(self, task: Task, frames: Frames) -> list[Answer]:
        """Ask the judge once, without the cache. This raises JudgeError if the judge fails."""
        with self._slots:
            return self._ask(task, frames)

    def _evaluate(
        self, task: Task, video: Video, file: VerdictFile | None, afresh: bool
    ) -> Outcome:
        origin = file.origin_of(video) if file else None
        if self._cache:
            self._cache.introduce(self._cached_as)
        try:
            frames = sample(video)
            if file and (earlier := file.answers_of(self.identity, frames, origin)):
                if origin:
                    with self.meter.saving(file.path):
                        file.tie_to(self.identity, origin)
                return earlier
            keys = cache_keys(self._cached_as, task, frames, self.identity.votes)
            # Saving is done within the slot, so that no request follows a failed write.
            with self._slots:
                answers = majority([self._vote(key, task, frames, afresh) for key in keys])
                if file:
                    with self.meter.saving(file.path):
                        file.write(answers, self.identity, frames, origin)
        except (VideoError, JudgeError) as error:
            failure = Failure.of(error)
            logger.debug(f"A video of {task.id} was not judged: {failure.reason}")
            if file:
                with self.meter.saving(file.path.parent):
                    file.write_failure(failure)
            return failure
        finally:
            self.meter.raise_if_write_failed()
        return answers

    def _vote(self, key: Key, task: Task, frames: Frames, afresh: bool) -> list[Answer]:
        if afresh or not self._cache:
            return self._ask(task, frames)
        return self._cache.read_or_ask(key, task, partial(self._ask, task, frames), self.meter)

    def _ask(self, task: Task, frames: Frames) -> list[Answer]:
        self.meter.raise_if_stopped()
        try:
            return self.judge.answer(task, frames)
        except (InputError, RunStopped) as reason:  # a wrong key is wrong for every video
            self.meter.stop(reason)
            raise
        finally:
            note_progress()
