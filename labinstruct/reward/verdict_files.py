"""Verdicts on disk: the official `qa_results` shape, plus what they are verdicts of."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest, write_json, write_text
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdicts import Answer, Failure, JudgeError, Reply
from labinstruct.schema import fold, read_record
from labinstruct.video.sampling import JUDGE_FPS, Frames

FORMAT = 1


class Stored(Reply):
    format: int = FORMAT
    task_id: str | None = None
    judge_model: str | None = None
    judge_fps: float | None = None
    judge: Identity | None = None
    fingerprint: str | None = None

    @property
    def identity(self) -> Identity:
        """The official tools record the model, and frames over duration, such as 3.938."""
        rate = round(self.judge_fps or JUDGE_FPS)
        options = {} if rate == JUDGE_FPS else {"fps": rate}
        return self.judge or Identity(model=self.judge_model or "unknown", options=options)

    def answers_to(self, task: Task) -> list[Answer] | Failure:
        try:
            answers = self.answers(task.checklist)
        except JudgeError as error:
            return Failure.of(error)
        asked = {result.qa_id.casefold(): result.question for result in self.qa_results}
        for item in task.checklist:
            if fold(asked[item.qa_id.casefold()] or item.question) != fold(item.question):
                return Failure.of(f"{item.qa_id} was reworded after it was judged")
        return answers


def fingerprint(task: Task, frames: Frames) -> str:
    return digest(task.id, *(item.model_dump_json() for item in task.checklist), *frames.jpegs)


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
    """`<name>.json` holds verdicts. In its absence, `<name>.failed` may say why."""

    path: Path
    task: Task

    def read(self) -> Stored | None:
        if not self.path.exists():
            return None
        stored = read_record(Stored, self.path, FORMAT)
        if stored.task_id and fold(stored.task_id) != fold(self.task.id):
            raise InputError(
                f"{self.path}: task_id is {stored.task_id!r}, but the file is named for "
                f"{self.task.id}. Rename or remove it."
            )
        return stored

    def answers_of(self, judge: Identity, frames: Frames) -> list[Answer] | None:
        """The stored answers, if they are this judge's on these frames and this checklist."""
        stored = self.read()
        if stored and (stored.identity, stored.fingerprint) == (
            judge,
            fingerprint(self.task, frames),
        ):
            return stored.answers(self.task.checklist)
        return None

    def why_absent(self) -> Failure:
        note = self._failure_note
        said = note.read_text("utf-8").strip() if note.exists() else f"no {self.path.name}"
        return Failure.of(said)

    def write(self, answers: list[Answer], judge: Identity, frames: Frames) -> None:
        document = {
            "format": FORMAT,
            "task_id": self.task.id,
            "task_level": self.task.level,
            "qa_results": results_of(answers),
            "judge_model": judge.model,
            "judge_fps": frames.fps,
            "judge_frames": len(frames.jpegs),
            "judge": judge.model_dump(),
            "fingerprint": fingerprint(self.task, frames),
        }
        self._set_aside()
        write_json(self.path, document)
        self._failure_note.unlink(missing_ok=True)

    def write_failure(self, failure: Failure) -> None:
        self._set_aside()
        write_text(self._failure_note, failure.reason + "\n")

    def _set_aside(self) -> None:
        """Verdicts on an earlier video must not be scored, but they were paid for."""
        if self.path.exists():
            kept = self.path.parent / "superseded"
            kept.mkdir(exist_ok=True)
            self.path.replace(kept / f"{self.path.stem}.{digest(self.path.read_bytes())}.json")

    @property
    def _failure_note(self) -> Path:
        return self.path.with_suffix(".failed")
