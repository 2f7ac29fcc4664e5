"""The one routine that makes a result: survey a folder, and then generate and judge what it lacks.

`eval`, `judge`, a run's rounds and every second judge use it.
"""

from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from labinstruct import migrations
from labinstruct.data.task import Task
from labinstruct.distributed.world import ALONE, World
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.generating import (
    VideoFolder,
    generate_videos,
    planned_spec,
    refuse_other_videos,
    why_no_video,
)
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import AVERAGE, REUSE_VERDICT
from labinstruct.eval.samples import Sample, find_video, sample_seed, verdict_file
from labinstruct.eval.spec import EvalSpec
from labinstruct.models.base import Generator
from labinstruct.origin import VideoOrigin, system_in
from labinstruct.progress import track
from labinstruct.reward.evaluator import Evaluator, Outcome
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import validate


@dataclass(frozen=True)
class Survey:
    """What an evaluation's folder held, before any work."""

    evaluation: Evaluation
    found: EvalResult
    pending: Sequence[Sample]
    """The samples that need a video or verdicts."""
    seed: int

    @property
    def missing_videos(self) -> int:
        return sum(sample.video is None for sample in self.pending)

    def result(self) -> EvalResult:
        """Call it after `complete`. A folder that lacked nothing is not read again."""
        return self.evaluation.read() if self.pending else self.found


def survey(
    evaluation: Evaluation,
    judge: Identity,
    generator: Generator | None = None,
    seed: int = 0,
    only: Sequence[Task] | None = None,
    beside: EvalResult | None = None,
    videos_may_be_deleted: bool = False,
) -> Survey:
    """Read a folder, and refuse it if it holds the work of another system or judge.

    This writes nothing. Without a generator, the videos must exist. With `only`, the other tasks
    count in the result, but get no work. `beside` is a result that has just read the same videos.
    Verdicts without their video are set aside, unless `videos_may_be_deleted`.
    """
    found, tasks = evaluation.read(beside=beside), only or evaluation.tasks
    videos = {sample.video.path: sample.video for sample in found.samples if sample.video}
    specs = {"this evaluation": planned_spec(generator, tasks[0], seed)} if generator else {}
    for number, (folder, verdicts) in evaluation.by_sample.items():
        if generator:
            refuse_other_videos(generator, tasks, folder, sample_seed(seed, number), videos)
        own = [sample for sample in found.samples if sample.number == number]
        for sample in own:
            judged = EvalSpec(judges=[sample.stored.identity] if sample.stored else [])
            file, remedy = verdict_file(verdicts, sample.task), "Give each judge its own --out."
            AVERAGE.require(file.path, judged, EvalSpec(judges=[judge]), remedy)
        specs |= _systems_in(verdicts, own)
    AVERAGE.require_alike(
        specs.items(), "Give each model its own videos, and choose another --out."
    )

    def is_pending(sample: Sample) -> bool:
        if sample.video:
            return not _is_settled(sample, judge, evaluation.by_sample[sample.number][1])
        return bool(sample.failure) or not videos_may_be_deleted

    ids = {task.id for task in tasks}
    pending = [sample for sample in found.samples if sample.task.id in ids and is_pending(sample)]
    return Survey(evaluation, found, pending, seed)


def complete(
    surveys: Sequence[Survey],
    evaluator: Evaluator,
    generator: Generator | None = None,
    world: World = ALONE,
) -> None:
    """Do what is pending, on all ranks. Each video is judged while the next is generated."""
    world.broadcast(partial(_set_aside_outdated_verdicts, surveys))
    submitted: list[Future[Outcome]] = []

    def judge(videos: Path, verdicts: Path, task: Task) -> None:
        video, file = find_video(videos, task), verdict_file(verdicts, task)
        if not video.exists() and (reason := why_no_video(videos, task)):
            file.write_failure(Failure.of(reason))
        else:
            submitted.append(evaluator.submit(task, video, file.path))

    folders = [
        VideoFolder(
            videos,
            [sample.task for sample in each.pending if sample.number == number],
            sample_seed(each.seed, number),
            partial(judge, videos, verdicts),
        )
        for each in surveys
        for number, (videos, verdicts) in each.evaluation.by_sample.items()
    ]
    if generator:
        generate_videos(generator, folders, world)
    else:
        for folder, task in world.assign([(f, task) for f in folders for task in f.tasks]):
            folder.when_done(task)
    for future in track(as_completed(submitted), "Judging", len(submitted)):
        future.result()


def _systems_in(verdicts: Path, samples: Sequence[Sample]) -> dict[str, EvalSpec]:
    """Return the system of each video, and of the verdicts that will stay, whatever their task."""
    specs = {}
    for sample in samples:
        if sample.video:
            specs[str(sample.video.path)] = EvalSpec(system_in(sample.video.meta))
        elif sample.origin:
            specs[str(verdict_file(verdicts, sample.task).path)] = EvalSpec(sample.origin.maker)
    own = {verdict_file(verdicts, sample.task).path for sample in samples}
    for file in sorted({*verdicts.glob("*.json")} - own):
        if isinstance(other := migrations.verdicts(file), dict) and other.get("video_origin"):
            specs[str(file)] = EvalSpec(validate(VideoOrigin, other["video_origin"], file).maker)
    return specs


def _is_settled(sample: Sample, judge: Identity, verdicts: Path) -> bool:
    """Say whether the stored verdicts hold, without decoding the video."""
    if not ((stored := sample.stored) and sample.video):
        return False
    task, video = sample.task, VideoOrigin.of(sample.video, verdicts)
    items = [(i.qa_id, i.dimension, i.importance, i.question) for i in task.checklist]
    was = {task.id: {"video": stored.video_origin, "checklist": stored.checklist}}
    now = {task.id: {"video": video, "checklist": items}}
    return not REUSE_VERDICT.broken_by(
        EvalSpec(judges=[stored.identity], tasks=was), EvalSpec(judges=[judge], tasks=now)
    )


def _set_aside_outdated_verdicts(surveys: Sequence[Survey]) -> None:
    """This comes first, so that no interruption leaves verdicts beside another video."""
    for each in surveys:
        for sample in each.pending:
            if not (sample.stored and sample.video):
                continue
            origin = sample.stored.video_origin
            if origin is None or origin.is_outdated_by(sample.video):
                _, verdicts = each.evaluation.by_sample[sample.number]
                verdict_file(verdicts, sample.task).set_aside_unless_about(sample.video.path)
