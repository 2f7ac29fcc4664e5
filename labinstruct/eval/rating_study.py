"""A rating study on disk: the videos that people rate, and each rater's verdicts on them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from labinstruct import migrations
from labinstruct.caveats import Caveat
from labinstruct.data.task import Item, Task
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import StoredTask
from labinstruct.eval.ratings_file import HUMAN
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Sample, sample_folder
from labinstruct.files import both_digests, read_text, write_json, write_text
from labinstruct.origin import VideoFile, VideoOrigin
from labinstruct.reward.verdict_files import Stored, VerdictFile, results_of
from labinstruct.reward.verdicts import Answer, Failure, Result, Verdict
from labinstruct.schema import Record, fold, validate

STUDY = "rating_study.json"
NOT_RATED = Failure("not fully rated")


class StoredVideo(Record):
    task: str
    number: int
    """Its number among the task's videos, from 1."""
    path: Path
    digest: str
    """Of its size, start, middle and end."""
    content: str | None = None
    """The fingerprint of all its bytes."""

    @classmethod
    def of(cls, task: str, number: int, path: Path) -> Self:
        sampled, content = both_digests(path)
        return cls(task=task, number=number, path=path, digest=sampled, content=content)

    @property
    def origin(self) -> VideoOrigin:
        file = str(self.path)
        return VideoOrigin(file=file, fingerprint=self.digest, content=self.content, maker={})

    def is_at(self, path: Path) -> bool:
        return bool(found := VideoFile.read(path)) and not self.origin.is_outdated_by(found)


class RatedModel(Record):
    """The tasks and videos of one model in a study."""

    name: str
    caveats: list[Caveat]
    tasks: list[StoredTask]
    videos: list[StoredVideo]

    @cached_property
    def task_by_id(self) -> dict[str, Task]:
        return {stored.id: stored.task() for stored in self.tasks}


class StudyFile(Record):
    """rating_study.json."""

    format: int = migrations.STUDY_FORMAT
    subjects: list[RatedModel]
    """The rated models."""


@dataclass(frozen=True)
class RatingFile:
    """One rater's answers about one video. A `.failed` file beside it says why it was skipped."""

    path: Path
    rater: str
    task: Task
    video: StoredVideo

    def verdicts(self) -> dict[Item, Verdict]:
        """Return the answers so far."""
        results = stored.qa_results if (stored := self._read()) else []
        return {self._item(result): result.verdict for result in results}

    def sample(self, task: Task) -> Sample:
        """Score the answers with `task`, whose importances may differ from the study's.

        A video counts only if all its questions are answered, and it was not skipped.
        """
        number, stored = self.video.number, self._read()
        if reason := self.why_skipped():
            return Sample(task, number, Failure.of(f"skipped, because {reason}"))
        if not stored or len(stored.qa_results) < len(self.task.checklist):
            return Sample(task, number, NOT_RATED)
        return Sample(
            task, number, stored.answers_to(task), stored.video_origin or self.video.origin
        )

    def write(self, verdicts: Mapping[Item, Verdict]) -> None:
        origin = VerdictFile(self.path, self.task).origin_of(self.video.path)
        answers = [Answer(item, verdicts[item]) for item in self.task.checklist if item in verdicts]
        document = {
            "format": migrations.VERDICTS_FORMAT,
            "task_id": self.task.id,
            "task_level": self.task.level,
            "qa_results": results_of(answers),
            "judge_model": HUMAN.model,
            "rater": self.rater,
            "video_origin": origin and origin.model_dump(mode="json"),
        }
        write_json(self.path, document)

    def why_skipped(self) -> str | None:
        return read_text(self._skip_file).strip() if self._skip_file.exists() else None

    def skip(self, reason: str) -> None:
        write_text(self._skip_file, f"{reason}\n")

    def undo_skip(self) -> None:
        self._skip_file.unlink(missing_ok=True)

    def _read(self) -> Stored | None:
        if not (stored := VerdictFile(self.path, self.task).read()):
            return None
        if stored.video_origin and stored.video_origin.fingerprint != self.video.digest:
            raise InputError(
                f"{self.path} holds answers about another video than the one in this study. "
                "Move it out of the study."
            )
        for result in stored.qa_results:
            self._item(result)
        return stored

    def _item(self, result: Result) -> Item:
        """Return the question that a result answers, which must have the same wording."""
        for item in self.task.checklist:
            is_reworded = fold(result.question or item.question) != fold(item.question)
            if item.qa_id.casefold() == result.qa_id.casefold() and not is_reworded:
                return item
        raise InputError(
            f"{self.path} answers another question {result.qa_id} than the one in this study. "
            "Move it out of the study."
        )

    @property
    def _skip_file(self) -> Path:
        return self.path.with_suffix(".failed")


def model_folder_name(name: str) -> str:
    """Make a model's name safe as a folder name, and as MODEL in `RATINGS:MODEL`."""
    return re.sub(r"[^\w.-]+", "_", name).strip("._")


@dataclass(frozen=True)
class Study:
    folder: Path
    models: Sequence[RatedModel]

    @classmethod
    def saved_in(cls, folder: Path) -> Self | None:
        file = folder / STUDY
        if not file.exists():
            return None
        return cls(folder, validate(StudyFile, migrations.rating_study(file), file).subjects)

    def save(self) -> None:
        document = StudyFile(subjects=list(self.models)).model_dump(mode="json")
        write_json(self.folder / STUDY, document)

    @property
    def raters(self) -> list[str]:
        folders = sorted(self.folder.glob("[!.]*/"))
        return [f.name for f in folders if any((f / s.name).is_dir() for s in self.models)]

    def file(self, rater: str, model: RatedModel, video: StoredVideo) -> RatingFile:
        folder = sample_folder(self.folder / rater / model.name, video.number)
        task = model.task_by_id[video.task]
        return RatingFile(folder / f"{task.id}.json", rater, task, video)

    def ratings(
        self, raters: Sequence[str], model: RatedModel, video: StoredVideo, task: Task
    ) -> list[Sample]:
        """Return one sample for each rater who finished the video, or one that says why not."""
        samples = [self.file(rater, model, video).sample(task) for rater in raters]
        if finished := [sample for sample in samples if sample.answers]:
            return finished
        with_reason = (sample for sample in samples if sample.outcome != NOT_RATED)
        return [next(with_reason, Sample(task, video.number, NOT_RATED))]

    def result(self, raters: Sequence[str], model: RatedModel, tasks: Sequence[Task]) -> EvalResult:
        """Average the raters' scores. A majority vote would turn a disagreement into a miss."""
        by_id = {task.id: task for task in tasks}
        samples = []
        for video in model.videos:
            if task := by_id.get(video.task):
                samples += self.ratings(raters, model, video, task)
        who = f"Rated by {', '.join(raters) or 'no one yet'}."
        if len(raters) > 1:
            who += " A video's scores are means over the raters who finished it."
        return EvalResult(model.name, tasks, samples, [HUMAN], [*model.caveats, Caveat(text=who)])
