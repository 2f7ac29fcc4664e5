"""An evaluation's folder: one model's videos, verdicts and scores on one set of tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from labinstruct import migrations
from labinstruct.caveats import SYNTHETIC, Caveat
from labinstruct.data.contamination import MARKS, caveats_of, mark
from labinstruct.data.groups import grouping_keys, is_synthetic
from labinstruct.data.task import Item, Level, Task
from labinstruct.eval.best_of import BestOf
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import AVERAGE
from labinstruct.eval.samples import (
    Sample,
    find_video,
    folder_of,
    sample_folder,
    sample_numbers,
    verdict_file,
)
from labinstruct.eval.spec import EvalSpec
from labinstruct.files import write_json
from labinstruct.liveness import note_progress
from labinstruct.origin import VideoFile, VideoOrigin
from labinstruct.reward.judges import distinct
from labinstruct.reward.verdict_files import REPLACED, Stored
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import Record, validate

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

    format: int = migrations.MANIFEST_FORMAT
    samples: int
    caveats: list[Caveat]
    tasks: list[StoredTask]
    best_of: bool = False
    second_judge: bool = False
    """Whether its videos are those of the evaluation whose folder holds this one."""


class SavedScores(Record):
    """The keys of scores.json by which a round is chosen, without reading its videos."""

    tasks: dict[str, dict[str, float]]
    unjudged: dict[str, str]
    origin: dict[str, Any]

    @classmethod
    def of(cls, folder: Path) -> Self:
        return validate(cls, migrations.scores(folder / SCORES), folder / SCORES)

    @property
    def overalls(self) -> dict[str, float]:
        return {task: metrics["overall"] for task, metrics in self.tasks.items()}


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    tasks: Sequence[Task]
    caveats: Sequence[Caveat] = ()
    samples: int = 1
    shows_best_of: bool = False
    other_videos: Path | None = None
    """The videos that it judges, if they are not in its folder."""
    is_bare: bool = False
    """The folder holds only verdicts, as `judge` and the official tools write them. Without
    `other_videos`, the verdicts say where their videos are."""

    @classmethod
    def saved_in(cls, folder: Path, data: Path | None = None) -> Self:
        file = folder / MANIFEST
        manifest = validate(Manifest, migrations.manifest(file, data), file)
        tasks = [stored.task() for stored in manifest.tasks]
        videos = folder.resolve().parent / "videos" if manifest.second_judge else None
        return cls(folder, tasks, manifest.caveats, manifest.samples, manifest.best_of, videos)

    @property
    def videos(self) -> Path:
        return self.other_videos or self.folder / "videos"

    @property
    def verdicts(self) -> Path:
        return self.folder if self.is_bare else self.folder / "verdicts"

    @property
    def by_sample(self) -> dict[int, tuple[Path, Path]]:
        """The folder of videos and the folder of verdicts, by sample number."""
        return {
            number: (sample_folder(self.videos, number), sample_folder(self.verdicts, number))
            for number in sample_numbers(self.samples)
        }

    @property
    def second(self) -> Self:
        """The same videos under the second judge."""
        folder = self.folder / SECOND_JUDGE
        return replace(self, folder=folder, shows_best_of=False, other_videos=self.videos)

    def read(self, name: str = "", beside: EvalResult | None = None) -> EvalResult:
        """Refuse a folder that mixes systems or judges. `beside` has just read the same videos."""
        result = self.read_as_it_is(name, beside)
        specs = (
            (self.verdicts / sample.name, self.spec_of(sample.stored, sample.number))
            for sample in result.samples
            if sample.stored and sample.answers
        )
        AVERAGE.require_alike(specs, "Judge each model with one judge, in a folder of its own.")
        return result

    def spec_of(self, stored: Stored, number: int) -> EvalSpec:
        """Return what a sample's verdicts say of their judge, and of what made their video."""
        origin, folder = stored.video_origin, None
        if origin and not origin.maker and self.is_bare:
            folder = self._folder_judged(origin, number)
            folder = folder if number == 1 else folder.parent
        return EvalSpec(origin.maker if origin else None, folder, judges=[stored.identity])

    def read_as_it_is(self, name: str = "", beside: EvalResult | None = None) -> EvalResult:
        """Read each video and verdict file once. Its scores may mix what `read` refuses."""
        known = {s.video.path: s.video for s in beside.samples if s.video} if beside else {}
        numbers = sample_numbers(self.samples)
        samples = [self._sample(task, n, known) for task in self.tasks for n in numbers]
        origins = [sample.origin for sample in samples if sample.origin]
        judges = distinct(s.stored.identity for s in samples if s.stored and s.answers)[:1]
        caveats = [*self.caveats] or [c for origin in origins for c in origin.caveats]
        if any(map(is_synthetic, self.tasks)):
            caveats.append(SYNTHETIC)
        system = next((origin.maker for origin in origins), {})
        videos = self.other_videos if self.is_bare else self.videos
        result = EvalResult(name, self.tasks, samples, judges, caveats, system, videos)
        return result.with_caveats(caveats_of(self.verdicts))

    def with_best_of(self, result: EvalResult, second: EvalResult | None = None) -> EvalResult:
        """Let `result` choose, if a second judge has verdicts here with which to score that."""
        if not second and self.second.verdicts.is_dir():
            second = self.second.read(beside=result)
        return replace(result, best_of=BestOf(result, second)) if second else result

    def save(self, result: EvalResult) -> None:
        for caveat in self.caveats:
            if caveat.kind in MARKS:  # a user can pass either folder to a command alone
                mark(self.videos, [], caveat)
                mark(self.verdicts, [], caveat)
        manifest = Manifest(
            samples=self.samples,
            caveats=list(self.caveats),
            tasks=list(map(StoredTask.of, self.tasks)),
            best_of=self.shows_best_of,
            second_judge=self.other_videos is not None,
        )
        scores = result.to_json()
        if result.best_of:
            scores["best_of"] = result.best_of.to_json()
        write_json(self.folder / MANIFEST, manifest.model_dump(mode="json"))
        write_json(self.folder / SCORES, scores)

    def _folder_judged(self, origin: VideoOrigin, number: int) -> Path:
        return folder_of(sample_folder(self.verdicts, number) / origin.file).resolve()

    def _sample(self, task: Task, number: int, known: Mapping[Path, VideoFile]) -> Sample:
        note_progress()
        file = verdict_file(sample_folder(self.verdicts, number), task)
        stored = file.read()
        origin = stored.video_origin if stored else None
        folder: Path | None = sample_folder(self.videos, number)
        if self.is_bare and not self.other_videos:
            folder = self._folder_judged(origin, number) if origin else None
        path = find_video(folder, task) if folder else None
        video = known.get(path) or VideoFile.read(path) if path else None

        if not stored:
            was_asked = not self.is_bare or file.failure_file.exists()
            return Sample(task, number, file.why_absent(), video=video, was_asked=was_asked)
        if origin and origin.is_outdated_by(video):
            return Sample(task, number, Failure.of(REPLACED), None, stored, video)
        if video and not origin:  # verdicts that name no video are about the one beside them
            origin = VideoOrigin.of(video, file.path.parent)
        return Sample(task, number, stored.answers_to(task), origin, stored, video)
