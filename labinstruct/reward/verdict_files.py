"""Verdict files: the official `qa_results` format, plus the judge and the video's origin."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labinstruct import migrations
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest, write_json, write_text
from labinstruct.origin import VideoFile, VideoOrigin
from labinstruct.reward.judges import Identity, distinct
from labinstruct.reward.verdicts import Answer, Failure, JudgeError, Reply
from labinstruct.schema import fold, validate
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import JUDGE_FPS, Frames, Video, sample

REPLACED = "the video was replaced after it was judged"


class Stored(Reply):
    task_id: str | None = None
    judge_model: str | None = None
    judge_fps: float | None = None
    judge_frames: int | None = None
    judge_size: tuple[int, int] | None = None
    judge: Identity | None = None
    fingerprint: str | None = None
    """Of the checklist and the frames."""
    video_origin: VideoOrigin | None = None

    @property
    def identity(self) -> Identity:
        """The official tools record only the model and a measured frame rate, such as 3.938."""
        rate = round(self.judge_fps or JUDGE_FPS)
        options = {} if rate == JUDGE_FPS else {"fps": rate}
        model, is_official = self.judge_model or "unknown", self.judge_model is not None
        return self.judge or Identity(model=model, options=options, papers_prompt=is_official)

    @property
    def checklist(self) -> list[tuple[str | None, ...]]:
        """The items as the judge was given them."""
        return [(r.qa_id, r.dimension, r.importance, r.question) for r in self.qa_results]

    def answers_to(self, task: Task) -> list[Answer] | Failure:
        try:
            answers = self.answers(task.checklist)
        except JudgeError as error:
            return Failure.of(error)
        questions = {result.qa_id.casefold(): result.question for result in self.qa_results}
        for item in task.checklist:
            if fold(questions[item.qa_id.casefold()] or item.question) != fold(item.question):
                return Failure.of(f"{item.qa_id} was reworded after it was judged")
        return answers


def fingerprint(task: Task, frames: Frames) -> str:
    return digest(task.id, *(item.model_dump_json() for item in task.checklist), *frames.jpegs)


def judges_in(out: Path) -> list[Identity]:
    """Return the judges of the verdicts in a command's folder, without those of a second judge."""
    judges = []
    for pattern in ("*.json", "verdicts/*.json", "*/verdicts/*.json"):
        for file in out.glob(pattern):
            if file.relative_to(out).parts[0] != "second_judge":
                with suppress(InputError):  # other files lie beside verdicts
                    judges.append(validate(Stored, migrations.verdicts(file), file).identity)
    return distinct(judges)


def results_of(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    return [
        {
            **answer.item.model_dump(),
            "verdict": answer.verdict,
            "confidence": answer.confidence,
            "rationale": answer.rationale,
        }
        for answer in answers
    ]


@dataclass(frozen=True)
class VerdictFile:
    """`<name>.json` holds verdicts. If it is missing, `<name>.failed` may hold the reason."""

    path: Path
    task: Task

    def read(self) -> Stored | None:
        if not self.path.exists():
            return None
        stored = validate(Stored, migrations.verdicts(self.path), self.path)
        if stored.task_id and fold(stored.task_id) != fold(self.task.id):
            raise InputError(
                f"{self.path}: task_id is {stored.task_id!r}, but the file is named for "
                f"{self.task.id}. Rename or remove it."
            )
        return stored

    def answers_of(
        self, judge: Identity, frames: Frames, origin: VideoOrigin | None = None
    ) -> list[Answer] | None:
        """Return the stored answers, if this judge gave them for this video and checklist."""
        stored = self.read()
        if not stored or not judge.can_reuse(stored.identity):
            return None
        # Another version of FFmpeg takes other frames from the same file.
        items = [(i.qa_id, i.dimension, i.importance, i.question) for i in self.task.checklist]
        has_same_file = origin and (stored.video_origin, stored.checklist) == (origin, items)
        if has_same_file or stored.fingerprint == fingerprint(self.task, frames):
            return stored.answers(self.task.checklist)
        return None

    def why_absent(self) -> Failure:
        file = self.failure_file
        reason = file.read_text("utf-8").strip() if file.exists() else f"no {self.path.name}"
        return Failure.of(reason)

    def origin_of(self, video: Video) -> VideoOrigin | None:
        found = VideoFile.read(video) if isinstance(video, Path) else None
        return VideoOrigin.of(found, self.path.parent) if found else None

    def write(
        self,
        answers: list[Answer],
        judge: Identity,
        frames: Frames,
        origin: VideoOrigin | None = None,
    ) -> None:
        document = {
            "format": migrations.VERDICTS_FORMAT,
            "task_id": self.task.id,
            "task_level": self.task.level,
            "qa_results": results_of(answers),
            "judge_model": judge.model,
            "judge_fps": frames.fps,
            "judge_frames": len(frames.jpegs),
            "judge_size": frames.size,
            "judge": judge.model_dump(),
            "fingerprint": fingerprint(self.task, frames),
            "video_origin": origin and origin.model_dump(mode="json"),
        }
        self._move_to_superseded()
        write_json(self.path, document)
        self.failure_file.unlink(missing_ok=True)

    def tie_to(self, judge: Identity, origin: VideoOrigin) -> None:
        """Record the video and the server of verdicts that are known to be this judge's on it."""
        stored = migrations.verdicts(self.path)
        tied = stored | {
            "judge": judge.after(validate(Stored, stored, self.path).identity).model_dump(),
            "video_origin": origin.model_dump(mode="json"),
        }
        if tied != stored:
            write_json(self.path, tied)

    def set_aside_unless_about(self, video: Path) -> None:
        stored = self.read()
        with suppress(VideoError):
            if stored and stored.fingerprint == fingerprint(self.task, sample(video)):
                return
        self.write_failure(Failure.of(REPLACED))

    def write_failure(self, failure: Failure) -> None:
        self._move_to_superseded()
        write_text(self.failure_file, failure.reason + "\n")

    def _move_to_superseded(self) -> None:
        """Outdated verdicts must not be scored, but they are kept because they were paid for."""
        if self.path.exists():
            folder = self.path.parent / "superseded"
            folder.mkdir(exist_ok=True)
            self.path.replace(folder / f"{self.path.stem}.{digest(self.path.read_bytes())}.json")

    @property
    def failure_file(self) -> Path:
        return self.path.with_suffix(".failed")
