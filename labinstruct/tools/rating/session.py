"""One rater's session: the order of the videos, and the answers that are saved so far.

The page refers to a video only by its position in that order, so it never sees a model's name.
For the same reason, no refusal names a file.
"""

from enum import StrEnum
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from labinstruct.eval.rating_study import Study
from labinstruct.files import digest
from labinstruct.local_server import Change, ChangeGuard, Refused
from labinstruct.reward.verdicts import Result
from labinstruct.seeds import derive_seed
from labinstruct.video.cutting import cut_clip, duration, frame_rate
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import MAX_SECONDS

VIDEOS_IN_MEMORY = 4


class State(StrEnum):
    UNFINISHED = "unfinished"
    RATED = "rated"
    SKIPPED = "skipped"


class SentAnswer(Result, Change):
    """Its `version` is the verdict that it replaces, or empty."""


class BlindCopy(NamedTuple):
    mp4: bytes
    fps: float


def blind_copy(video: Path) -> BlindCopy:
    """Encode the frames again as H.264, which browsers play. A damaged video raises VideoError.

    Only the frames are kept, because tags, sound and messages inside the video stream can all name
    the model.
    """
    return BlindCopy(cut_clip(video, 0, duration(video) or MAX_SECONDS), frame_rate(video))


class RatingSession:
    def __init__(self, study: Study, rater: str) -> None:
        listed = sorted(
            ((model, video) for model in study.models for video in model.videos),
            key=lambda each: derive_seed(0, rater, each[0].name, each[1].task, each[1].number),
        )
        self._rater = rater
        self._files = [study.file(rater, model, video) for model, video in listed]
        self._blind_copy = lru_cache(VIDEOS_IN_MEMORY)(blind_copy)
        self._guard = ChangeGuard()

    @property
    def order(self) -> str:
        """A fingerprint of which video is at which position. A larger sample changes it."""
        return digest(*(f"{file.task.id} {file.video.digest}" for file in self._files))

    def state(self, position: int) -> State:
        file = self._files[position]
        if file.sample(file.task).answers:
            return State.RATED
        return State.SKIPPED if file.why_skipped() else State.UNFINISHED

    def states(self) -> list[State]:
        return [self.state(position) for position in range(len(self._files))]

    def skipped(self) -> dict[Path, str]:
        """Return the reason for each skipped video."""
        return {file.video.path: why for file in self._files if (why := file.why_skipped())}

    def progress(self) -> dict[str, Any]:
        return {"rater": self._rater, "states": self.states()}

    def video(self, position: int) -> bytes:
        return self._open(position).mp4

    def questions(self, position: int) -> dict[str, Any]:
        """Opening a skipped video tries it again. If it cannot be read, it has no questions."""
        file = self._files[position]
        task, fps, items = file.task, 1.0, []
        try:
            copy = self._open(position)
        except VideoError as error:
            file.skip(str(error).replace(str(file.video.path), "it"))
        else:
            file.undo_skip()
            fps, given = copy.fps, file.verdicts()
            items = [
                {
                    "id": item.qa_id,
                    "en": item.question,
                    "zh": task.chinese.get(item.qa_id),
                    "verdict": given.get(item),
                }
                for item in task.checklist
            ]
        return {
            "instruction": task.instruction,
            "fps": fps,
            "items": items,
            "state": self.state(position),
            "why_skipped": file.why_skipped(),
        }

    def answer(self, position: int, sent: SentAnswer) -> None:
        file = self._files[position]
        if not (item := next((i for i in file.task.checklist if i.qa_id == sent.qa_id), None)):
            raise ValueError(sent.qa_id)
        self._open(position)  # a changed or damaged video takes no answers

        def saved() -> str:
            return file.verdicts().get(item, "")

        with self._guard.saving((position, item), sent, saved, lambda: saved() == sent.verdict):
            file.write(file.verdicts() | {item: sent.verdict})

    def skip(self, position: int) -> None:
        self._files[position].skip("the rater's browser cannot play it")

    def _open(self, position: int) -> BlindCopy:
        file = self._files[position]
        if not file.video.is_at(file.video.path):
            raise Refused(
                "This video's file was changed or removed after the study began. "
                "Start `labinstruct rate` again to see which file it is."
            )
        return self._blind_copy(file.video.path)
