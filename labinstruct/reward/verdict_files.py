"""Verdicts on disk: the official `qa_results` shape, plus what they are verdicts of."""

from dataclasses import dataclass
from pathlib import Path

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.files import check_format, digest, read_json, write_json, write_text
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdicts import Answer, Failure, JudgeError, Reply
from labinstruct.schema import fold, validate
from labinstruct.video.sampling import Frames

FORMAT = 1


class Stored(Reply):
    format: int = FORMAT
    task_id: str | None = None
    judge_model: str | None = None
    judge: Identity | None = None
    fingerprint: str | None = None

    @property
    def identity(self) -> Identity:
        """The official tools record the model's name alone."""
        return self.judge or Identity(model=self.judge_model or "unknown")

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


@dataclass(frozen=True)
class VerdictFile:
    """`<name>.json` holds verdicts. In its absence, `<name>.failed` may say why."""

    path: Path
    task: Task

    def read(self) -> Stored | None:
        if not self.path.exists():
            return None
        stored = validate(Stored, read_json(self.path), self.path)
        check_format(self.path, stored.format, FORMAT)
        if stored.task_id and fold(stored.task_id) != fold(self.task.id):
            raise InputError(
                f"{self.path}: task_id is {stored.task_id!r}, but the file is named for "
                f"{self.task.id}. Rename or remove it."
            )
        return stored

    def why_absent(self) -> Failure:
        note = self._failure_note
        said = note.read_text("utf-8").strip() if note.exists() else f"no {self.path.name}"
        return Failure.of(said)

    def write(self, answers: list[Answer], judge: Identity, frames: Frames) -> None:
        results = [
            {
                **answer.item.model_dump(),
                "verdict": answer.verdict,
                "confidence": answer.confidence,
                "rationale": answer.rationale,
            }
            for answer in answers
        ]
        document = {
            "format": FORMAT,
            "task_id": self.task.id,
            "task_level": self.task.level,
            "qa_results": results,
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
