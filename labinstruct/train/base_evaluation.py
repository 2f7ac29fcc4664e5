"""Take the evaluation of the base model from the folder that eval.reuse_base names.

A trial of a sweep takes it from another trial, if one has the same.

The videos and verdicts are copied into round 0, which then resumes from them. So the run scores
them itself, judges what was unjudged, and does not need the other folder again.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from labinstruct.data.folder import short_list
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import MANIFEST, SCORES, Evaluation
from labinstruct.eval.generating import planned_spec, why_no_video
from labinstruct.eval.rules import REUSE_RESULT, REUSE_VIDEO
from labinstruct.eval.samples import sample_seed, verdict_file, video_path
from labinstruct.eval.spec import EvalSpec, describe
from labinstruct.files import staged
from labinstruct.origin import META
from labinstruct.runs.folder import FINAL, RunFolder
from labinstruct.train.monitor.sweep import trial_id
from labinstruct.train.plan import Plan

logger = logging.getLogger(__name__)


def reused_splits(plan: Plan) -> dict[str, Path]:
    """Return the folder that each split of round 0 is taken from.

    A run gives all of them. A single evaluation gives the one whose scores this run reports.
    """
    if not plan.recipe.eval.reuse_base:
        return {}
    source = RunFolder(Path(plan.recipe.eval.reuse_base))
    if source.record_file.exists():
        return {split: source.evaluation(0, split) for split in plan.splits_of(0)}
    return {FINAL if plan.final else "test": source.path}


def check_reusable(plan: Plan) -> None:
    """Refuse an evaluation that is not the one that this run would make."""
    for split, source in _still_to_copy(plan).items():
        if mismatch := next(_mismatches(plan, split, source), None):
            raise InputError(
                f"eval.reuse_base: {source} cannot stand for this run's {split} evaluation, which "
                f"follows [{plan.evaluation_plan(split).table}]: {mismatch}. Name another folder, "
                "or pass --eval.reuse-base '' to evaluate the base model in this run."
            )


def copy_base_evaluation(plan: Plan) -> None:
    check_reusable(plan)  # again, because loading the weights took minutes
    for split, source in (_still_to_copy(plan) or dict(_of_other_trials(plan))).items():
        ours, theirs = plan.evaluation(0, split), Evaluation.saved_in(source)
        for number, (videos, verdicts) in ours.by_sample.items():
            their_videos, their_verdicts = theirs.by_sample[number]
            for task in _lacking(ours, videos):
                if (judged := verdict_file(their_verdicts, task).path).exists():
                    _copy(judged, verdicts)
                # The video, or the reason why there is none, comes last: it marks the task as done.
                video = video_path(their_videos, task)
                for file in (video.with_name(META), video, video.with_suffix(".failed")):
                    if file.exists():
                        _copy(file, videos / task.id)
        logger.info(f"Round 0's {split} evaluation is copied from {source}.")


def _still_to_copy(plan: Plan) -> dict[str, Path]:
    return {split: path for split, path in reused_splits(plan).items() if _is_due(plan, split)}


def _of_other_trials(plan: Plan) -> Iterator[tuple[str, Path]]:
    """A sweep may vary what an evaluation depends on, so a trial that differs is passed over."""
    trials = sorted(plan.folder.path.parent.glob("*/eval")) if trial_id() else []
    for split in (split for split in plan.splits_of(0) if _is_due(plan, split)):
        for source in (RunFolder(each.parent).evaluation(0, split) for each in trials):
            with suppress(InputError):
                if not any(_mismatches(plan, split, source)):
                    yield split, source
                    break


def _is_due(plan: Plan, split: str) -> bool:
    ours = plan.evaluation(0, split)
    lacks_videos = any(_lacking(ours, videos) for videos, _ in ours.by_sample.values())
    return lacks_videos and not plan.folder.has_scores(0, split)


def _lacking(evaluation: Evaluation, videos: Path) -> list[Task]:
    """Return the tasks that have neither a video nor a reason for having none."""
    tasks = evaluation.tasks
    return [t for t in tasks if not (video_path(videos, t).exists() or why_no_video(videos, t))]


def _mismatches(plan: Plan, split: str, source: Path) -> Iterator[str]:
    if not ((source / SCORES).exists() and (source / MANIFEST).exists()):
        yield f"it is not a finished evaluation, which has {SCORES} and {MANIFEST}"
        return
    from labinstruct.models.pipeline_generator import PipelineGenerator  # it needs torch

    recipe, planned = plan.recipe, plan.evaluation_plan(split)
    ours, saved = plan.evaluation(0, split), Evaluation.saved_in(source)
    tasks = {task.id: task for task in ours.tasks}
    if absent := sorted(tasks.keys() - {task.id for task in saved.tasks}):
        yield f"it lacks the tasks {short_list(absent)}"
    theirs = replace(saved, tasks=[task for task in saved.tasks if task.id in tasks]).read()
    checklists = {task.id: {"checklist": task.checklist} for task in ours.tasks}
    judges = [recipe.judge_of(split).identity()]
    wanted = EvalSpec(samples=ours.samples, judges=judges, tasks=checklists)
    if changes := REUSE_RESULT.broken_by(theirs.spec, wanted):
        yield f"it {describe(changes)}"

    adapter = Path(recipe.lora.init) if recipe.lora.init else None
    pipeline = PipelineGenerator.open(plan.model, planned.settings, adapter, plan.loading)
    generator = plan.wrap(pipeline, planned)
    for sample in theirs.samples:
        task, videos = tasks[sample.task.id], saved.by_sample[sample.number][0]
        if sample.video:
            wanted = planned_spec(
                generator, task, sample_seed(planned.settings.seed, sample.number)
            )
            found = EvalSpec.of_video(task.id, sample.video.meta)
            if changes := REUSE_VIDEO.broken_by(found, wanted):
                yield f"its video of {task.id} {describe(changes)}"
        elif not why_no_video(videos, task):  # with a reason, the run tries to generate it again
            yield f"{video_path(videos, task)} is missing"


def _copy(file: Path, folder: Path) -> None:
    with staged(folder / file.name) as stage:
        shutil.copyfile(file, stage)
