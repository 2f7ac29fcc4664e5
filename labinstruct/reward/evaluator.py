"""From a video to its verdicts. Training, the leaderboard and `ChecklistReward` all come here."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeAlias

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.reward.judges import Judge
from labinstruct.reward.verdict_files import VerdictFile, fingerprint
from labinstruct.reward.verdicts import Answer, Failure, JudgeError
from labinstruct.video.sampling import Frames, Video, VideoError, sample

Outcome: TypeAlias = list[Answer] | Failure


class Evaluator:
    """Samples and judges videos in the background. Use it in a `with` block."""

    def __init__(self, judge: Judge, concurrency: int) -> None:
        self.judge = judge
        self._pool = ThreadPoolExecutor(concurrency, thread_name_prefix="judge")
        self._refusal: InputError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Answers in flight are paid for, so they are awaited; the queue is not.
        self._pool.shutdown(cancel_futures=True)

    def submit(self, task: Task, video: Video, save_to: Path | None = None) -> Future[Outcome]:
        """With `save_to`, verdicts are kept in that file, and reused while they still apply."""
        if self._refusal:
            raise self._refusal
        file = VerdictFile(save_to, task) if save_to else None
        return self._pool.submit(self._evaluate, task, video, file)

    def _evaluate(self, task: Task, video: Video, file: VerdictFile | None) -> Outcome:
        try:
            frames = sample(video)
            if file and (earlier := self._earlier(file, frames)):
                return earlier
            answers = self._ask(task, frames)
        except (VideoError, JudgeError) as error:
            failure = Failure.of(error)
            if file:
                file.write_failure(failure)
            return failure
        if file:
            file.write(answers, self.judge.identity, frames)
        return answers

    def _earlier(self, file: VerdictFile, frames: Frames) -> list[Answer] | None:
        stored = file.read()
        applies = (self.judge.identity, fingerprint(file.task, frames))
        if stored and (stored.identity, stored.fingerprint) == applies:
            return stored.answers(file.task.checklist)
        return None

    def _ask(self, task: Task, frames: Frames) -> list[Answer]:
        if self._refusal:  # a wrong key is wrong for every video
            raise self._refusal
        try:
            answers = self.judge.answer(task, frames)
        except InputError as refusal:
            self._refusal = refusal
            raise
        if [answer.item for answer in answers] != list(task.checklist):
            raise JudgeError("the judge did not answer each item once, in order")
        return answers
