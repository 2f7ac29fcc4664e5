"""An evaluation's folder: one model's videos, verdicts and scores on one set of tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, Field

from labinstruct.caveats import Caveat
from labinstruct.data.contamination import MARKS, mark
from labinstruct.data.groups import grouping_keys
from labinstruct.data.task import Item, Level, Task
from labinstruct.distributed.world import World
from labinstruct.eval.best_of import BestOf
from labinstruct.eval.generating import (
    VideoFolder,
    expected_meta,
    generate_videos,
    refuse_other_videos,
)
from labinstruct.eval.judging import (
    judge_videos,
    refuse_other_judges,
    stored_makers,
    submit_video,
    wait_for_verdicts,
)
from labinstruct.eval.samples import sample_folder, sample_numbers, sample_seed
from labinstruct.eval.scoreboard import FORMAT as SCORES_FORMAT
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.files import write_json
from labinstruct.models.base import Generator
from labinstruct.origin import META, Maker, maker_in, one_maker, read_meta
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges import Identity
from labinstruct.schema import Record, read_record

FORMAT = 2
MANIFEST = "evaluation.json"
SCORES = "scores.json"
SECOND_JUDGE = "second_judge"


class StoredTask(Record):
    """The part of a task that scoring and reports need. It has no first frame."""

    id: str
    level: Level
    instruction: str
    checklist: tuple[Item, ...]
    spec: dict[str, Any]
    chinese: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(cls, task: Task) -> Self:
        keys = {key: getattr(task, key) for key in cls.model_fields}
        return cls(**keys | {"spec": grouping_keys(task)})

    def task(self) -> Task:
        return Task(**dict(self), first_frame=Path())


class Manifest(Record):
    """evaluation.json. It lists the tasks, so that the folder can be read without its data."""

    format: int = FORMAT
    samples: int
    caveats: list[Caveat]
    tasks: list[StoredTask]
    best_of: bool = False
    second_judge: bool = False
    """Whether its videos are those of the evaluation whose folder holds this one."""


class SavedScores(Record):
    """The keys of scores.json that are read back."""

    tasks: dict[str, dict[str, float]]
    unjudged: dict[str, str]
    origin: Maker | None = None
    caveats: list[Caveat] = Field(validation_alias=AliasChoices("caveats", "notes"))
    """An older file has no "caveats" key, and holds its caveats under "notes"."""


def saved_scores(folder: Path) -> SavedScores:
    return read_record(SavedScores, folder / SCORES, SCORES_FORMAT)


def saved_maker(folder: Path) -> Maker:
    """Return what made the saved scores. For older scores, only their videos' records say so."""
    if (maker := saved_scores(folder).origin) is not None:
        return maker
    records = sorted(folder.glob(f"videos/*/{META}"))
    metas = {file: read_meta(file.with_name("video.mp4")) or {} for file in records}
    makers = ((file, maker_in(meta)) for file, meta in metas.items())
    return one_maker(makers, f"Remove {folder}, and evaluate it again.")


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    tasks: Sequence[Task]
    caveats: Sequence[Caveat] = ()
    samples: int = 1
    shows_best_of: bool = False
    other_videos: Path | None = None
    """The videos that it judges, if they belong to another evaluation."""

    @classmethod
    def saved_in(cls, folder: Path) -> Self:
        manifest = read_record(Manifest, folder / MANIFEST, FORMAT)
        tasks = [stored.task() for stored in manifest.tasks]
        videos = folder.resolve().parent / "videos" if manifest.second_judge else None
        return cls(folder, tasks, manifest.caveats, manifest.samples, manifest.best_of, videos)

    @property
    def videos(self) -> Path:
        return self.other_videos or self.folder / "videos"

    @property
    def verdicts(self) -> Path:
        return self.folder / "verdicts"

    @property
    def by_sample(self) -> dict[int, tuple[Path, Path]]:
        """The folder of videos and the folder of verdicts, by sample number."""
        return {
            number: (sample_folder(self.videos, number), sample_folder(self.verdicts, number))
            for number in sample_numbers(self.samples)
        }

    @property
    def video_folders(self) -> list[Path]:
        return [videos for videos, _ in self.by_sample.values()]

    @property
    def second(self) -> Self:
        """The same videos under the second judge."""
        folder = self.folder / SECOND_JUDGE
        return replace(self, folder=folder, shows_best_of=False, other_videos=self.videos)

    def refuse_other_origins(self, generator: Generator, judge: Identity, seed: int) -> None:
        """Refuse a folder that holds another model's videos or verdicts, or another judge's."""
        makers = {"this evaluation": maker_in(expected_meta(generator, self.tasks[0], seed))}
        for number, (videos, verdicts) in self.by_sample.items():
            refuse_other_judges(judge, self.tasks, verdicts)
            refuse_other_videos(generator, self.tasks, videos, sample_seed(seed, number))
            makers |= stored_makers(verdicts)
        one_maker(makers.items(), "Choose another --out.")

    def judge_the_unjudged(self, evaluator: Evaluator) -> None:
        """Try once more to judge each video that has no verdicts."""
        unjudged = [sample for sample in self.scoreboard().samples if sample.failure]
        for number, folders in self.by_sample.items():
            judge_videos(evaluator, [s.task for s in unjudged if s.number == number], *folders)

    def scoreboard(self) -> Scoreboard:
        return Scoreboard.read(self.tasks, self.verdicts, self.caveats, self.samples, self.videos)

    def best_of(self, board: Scoreboard) -> BestOf:
        """Choose by `board`. The second judge scores the choice, if the folder has its verdicts."""
        return BestOf(board, self.second.scoreboard() if self.second.verdicts.is_dir() else board)

    def save(self, board: Scoreboard) -> None:
        for caveat in self.caveats:
            if caveat.kind in MARKS:  # a user can pass either folder to a command alone
                mark(self.videos, [], caveat)
                mark(self.verdicts, [], caveat)
        tasks = list(map(StoredTask.of, self.tasks))
        manifest = Manifest(
            samples=self.samples,
            caveats=list(self.caveats),
            tasks=tasks,
            best_of=self.shows_best_of,
            second_judge=self.other_videos is not None,
        )
        scores = board.to_json()
        if self.shows_best_of:
            scores["best_of"] = self.best_of(board).to_json()
        write_json(self.folder / MANIFEST, manifest.model_dump(mode="json"))
        write_json(self.folder / SCORES, scores)


def generate_and_judge(
    evaluations: Sequence[Evaluation],
    generator: Generator,
    evaluator: Evaluator,
    world: World,
    seed: int,
) -> None:
    """Do what is missing, on all ranks. Each video is judged while the next is generated."""
    submitted = []

    def judge(videos: Path, verdicts: Path, task: Task) -> None:
        submitted.append(submit_video(evaluator, task, videos, verdicts))

    folders = [
        VideoFolder(videos, each.tasks, sample_seed(seed, number), partial(judge, videos, verdicts))
        for each in evaluations
        for number, (videos, verdicts) in each.by_sample.items()
    ]
    generate_videos(generator, folders, world)
    wait_for_verdicts(submitted)
