"""A rating study on disk: the videos that people rate, and each rater's verdicts on them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from labinstruct.benchmark.task import Task
from labinstruct.caveats import Caveat
from labinstruct.eval.evaluation import StoredTask
from labinstruct.eval.judging import verdict_file
from labinstruct.eval.ratings_file import HUMAN
from labinstruct.eval.samples import Sample, sample_folder
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.files import write_json
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import Record, read_record

FORMAT = 2
STUDY = "rating_study.json"


class StoredVideo(Record):
    task: str
    number: int
    """Its number among the task's videos, from 1."""
    path: Path
    digest: str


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

    format: int = FORMAT
    subjects: list[RatedModel]
    """The rated models."""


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
        return cls(folder, read_record(StudyFile, file, FORMAT).subjects) if file.exists() else None

    def save(self) -> None:
        document = StudyFile(subjects=list(self.models)).model_dump(mode="json")
        write_json(self.folder / STUDY, document)

    @property
    def raters(self) -> list[str]:
        folders = sorted(self.folder.glob("[!.]*/"))
        return [f.name for f in folders if any((f / s.name).is_dir() for s in self.models)]

    def file(self, rater: str, model: RatedModel, video: StoredVideo) -> VerdictFile:
        folder = sample_folder(self.folder / rater / model.name, video.number)
        return verdict_file(folder, model.task_by_id[video.task])

    def ratings(self, raters: Sequence[str], model: RatedModel, video: StoredVideo) -> list[Sample]:
        """Return one sample for each rater who has answered every question about the video."""
        task = model.task_by_id[video.task]
        files = (self.file(rater, model, video).read() for rater in raters)
        samples = (
            Sample(task, video.number, stored.answers_to(task)) for stored in files if stored
        )
        return [sample for sample in samples if sample.answers]

    def scoreboard(self, raters: Sequence[str], model: RatedModel) -> Scoreboard:
        """Average the raters' scores. A majority vote would turn a disagreement into a miss."""
        samples = []
        for video in model.videos:
            if ratings := self.ratings(raters, model, video):
                samples += ratings
            else:
                task = model.task_by_id[video.task]
                samples.append(Sample(task, video.number, Failure("not fully rated")))
        who = f"Rated by {', '.join(raters) or 'no one yet'}."
        if len(raters) > 1:
            who += " A video's scores are means over the raters who finished it."
        tasks = list(model.task_by_id.values())
        return Scoreboard(tasks, samples, [HUMAN], [*model.caveats, Caveat(text=who)])
