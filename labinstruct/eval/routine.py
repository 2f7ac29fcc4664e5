"""The one routine that makes a result: survey a folder, and then generate and judge what it lacks.

`eval`, `judge`, a run's rounds and every second judge use it.
"""

from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from labinstruct import migrations
from labinstruct.data.task import Task
from labinstruct.distributed.world import ALONE, World
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.generating import (
    VideoFolder,
    generate_videos,
    planned_spec,
    refuse_other_videos,
    why_no_video,
)
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import AVERAGE, JUDGE_AGAIN, REUSE_VERDICT
from labinstruct.eval.samples import (
    Sample,
    find_video,
    sample_folder,
    sample_numbers,
    sample_seed,
    samples_in,
    verdict_file,
)
from labinstruct.eval.spec import EvalSpec
from labinstruct.models.base import Generator
from labinstruct.origin import VideoOrigin, system_in
from labinstruct.progress import track
from labinstruct.reward.evaluator import Evaluator, Outcome
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdict_files import Stored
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
    found, tasks = evaluation.read_as_it_is(beside=beside), only or evaluation.tasks
    if generator:
        videos = {sample.video.path: sample.video for sample in found.samples if sample.video}
        for number, (folder, _) in evaluation.by_sample.items():
            refuse_other_videos(generator, tasks, folder, sample_seed(seed, number), videos)

    def is_pending(sample: Sample) -> bool:
        if sample.video:
            return not _is_settled(sample, judge, evaluation.by_sample[sample.number][1])
        return bool(sample.failure) or not videos_may_be_deleted

    ids = {task.id for task in tasks}
    pending = [sample for sample in found.samples if sample.task.id in ids and is_pending(sample)]
    result = Survey(evaluation, found, pending, seed)
    _refuse_mixing(result, judge, planned_spec(generator, tasks[0], seed) if generator else None)
    return result


def complete(
    surveys: Sequence[Survey],
    evaluator: Evaluator,
    generator: Generator | None = None,
    world: World = ALONE,
    picker: Evaluator | None = None,
) -> None:
    """Do what is pending, on all ranks. Each video is judged while the next is generated.

    The `picker` serves stepwise generation, if that is not the evaluator's job.
    """
    world.broadcast(partial(_set_aside_outdated_verdicts, surveys, bool(generator)))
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
        generate_videos(generator, folders, world, picker or evaluator)
    else:
        for folder, task in world.assign([(f, task) for f in folders for task in f.tasks]):
            folder.when_done(task)
    for future in track(as_completed(submitted), "Judging", len(submitted)):
        future.result()


def _refuse_mixing(survey: Survey, judge: Identity, planned: EvalSpec | None) -> None:
    """Refuse work after which the folder would hold more than one system or measure."""
    evaluation, asked = survey.evaluation, EvalSpec(judges=[judge])
    pending, remedy = {sample.name for sample in survey.pending}, "Give each judge its own --out."
    specs: dict[object, EvalSpec] = {"this evaluation": planned} if planned else {}
    staying = _verdicts_of_other_tasks(evaluation)
    for sample in survey.found.samples:
        file = evaluation.verdicts / f"{sample.name}.json"
        if sample.video:
            system = system_in(sample.video.meta)
            folder = evaluation.videos.resolve() if evaluation.is_bare and not system else None
            specs[sample.video.path] = EvalSpec(system, folder)
        if sample.stored:
            rule = AVERAGE if sample.answers and sample.name not in pending else JUDGE_AGAIN
            rule.require(file, _as_judged(sample.stored), asked, remedy)
        # A generator keeps the verdicts of a deleted video, which it may make again.
        if sample.stored and not sample.video and (sample.name not in pending or planned):
            staying[file] = sample.stored, sample.number

    is_replacing = any(s.stored and s.video and not s.answers for s in survey.pending)
    for file, (stored, number) in staying.items():
        specs[file] = replace(evaluation.spec_of(stored, number), judges=[])
        JUDGE_AGAIN.require(file, _as_judged(stored), asked, remedy)
        origin = stored.video_origin
        if is_replacing and origin and not (origin.maker or (file.parent / origin.file).exists()):
            raise InputError(
                f"{file} is about a video that is gone, and other videos were replaced, so one "
                "score could mix two models. Choose another --out, or remove that file."
            )
    AVERAGE.require_alike(specs.items(), "Give each model its own videos, and another --out.")


def _as_judged(stored: Stored) -> EvalSpec:
    return EvalSpec(judges=[stored.identity.in_place])


def _verdicts_of_other_tasks(evaluation: Evaluation) -> dict[Path, tuple[Stored, int]]:
    """Return the verdicts of other tasks and samples, which a later command would also score."""
    own, found = {f"{task.id}.json" for task in evaluation.tasks}, {}
    for number in sample_numbers(samples_in(evaluation.verdicts)):
        for file in sorted(sample_folder(evaluation.verdicts, number).glob("*.json")):
            if number > evaluation.samples or file.name not in own:
                document = migrations.verdicts(file)
                if isinstance(document, dict) and "qa_results" in document:
                    found[file] = validate(Stored, document, file), number
    return found


def _is_settled(sample: Sample, judge: Identity, verdicts: Path) -> bool:
    """Say whether the stored verdicts hold, without decoding the video."""
    if not ((stored := sample.stored) and sample.video) or judge.adds_to(stored.identity):
        return False
    task, video = sample.task, VideoOrigin.of(sample.video, verdicts)
    items = [(i.qa_id, i.dimension, i.importance, i.question) for i in task.checklist]
    was = {task.id: {"video": stored.video_origin, "checklist": stored.checklist}}
    now = {task.id: {"video": video, "checklist": items}}
    return not REUSE_VERDICT.broken_by(
        EvalSpec(judges=[stored.identity], tasks=was), EvalSpec(judges=[judge], tasks=now)
    )


def _set_aside_outdated_verdicts(surveys: Sequence[Survey], will_generate: bool) -> None:
    """This comes first, so that no interruption leaves verdicts beside another video."""
    for each in surveys:
        for sample in each.pending:
            if not sample.stored:
                continue
            origin = sample.stored.video_origin
            file = verdict_file(each.evaluation.by_sample[sample.number][1], sample.task)
            if sample.video and (origin is None or origin.is_outdated_by(sample.video)):
                file.set_aside_unless_about(sample.video.path)
            elif not (sample.video or will_generate):
                file.write_failure(Failure.of("its video is missing"))
