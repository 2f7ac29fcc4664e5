"""Select the videos of a rating study. A study can gain videos, but never loses one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from labinstruct.data.folder import short_list
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import StoredTask
from labinstruct.eval.rating_study import RatedModel, StoredVideo, Study, model_folder_name
from labinstruct.eval.rules import AVERAGE
from labinstruct.eval.spec import EvalSpec
from labinstruct.origin import VideoFile, system_in
from labinstruct.seeds import derive_seed
from labinstruct.tools.rating.candidates import Candidates

MAX_VIDEOS = 10_000


def plan_study(out: Path, candidates: Sequence[Candidates], sample: int | None) -> Study:
    """Return the study in `out` with the selected videos added to it. Nothing is saved yet."""
    saved = Study.saved_in(out)
    if not saved and (not candidates or any(out.glob("[!.]*"))):
        raise InputError(
            f"{out} holds no rating study. To start one, give the videos to rate and a new --out."
        )
    names = [candidate.name for candidate in candidates]
    if len({model_folder_name(name).casefold() for name in names}) < len(names):
        raise InputError(f"Two of {short_list(names)} would share a folder name. Rename one.")
    models = {model.name: model for model in saved.models} if saved else {}
    for candidate in candidates:
        name = model_folder_name(candidate.name)
        models[name] = _extended(models.get(name), candidate, sample)
    if (count := sum(len(model.videos) for model in models.values())) > MAX_VIDEOS:
        raise InputError(
            f"The study would have {count:,} videos, which is over the limit of "
            f"{MAX_VIDEOS:,}. Use --sample to rate fewer."
        )
    study = Study(out, list(models.values()))
    _refuse_changed_videos(study)
    for name in map(model_folder_name, names):
        videos = filter(None, (VideoFile.read(video.path) for video in models[name].videos))
        specs = ((video.path, EvalSpec(system_in(video.meta))) for video in videos)
        AVERAGE.require_alike(specs, "Give each model's folder of videos its own name.")
    return study


def _extended(earlier: RatedModel | None, candidate: Candidates, sample: int | None) -> RatedModel:
    """Add one model's videos up to the sample size.

    The random order depends only on the task and sample number, so that all models are rated on the
    same tasks.
    """
    listed = {(video.task, video.number): video for video in earlier.videos} if earlier else {}
    tasks = dict(earlier.task_by_id) if earlier else {}
    # Videos in common are checked by their content. Without any, only the folder can tell.
    is_disjoint = not any((task.id, number) in listed for task, number in candidate.videos)
    folder = candidate.folder.resolve()
    if listed and is_disjoint and not any(v.path.is_relative_to(folder) for v in listed.values()):
        raise InputError(
            f"The study has other videos under the name {candidate.name}, and those in {folder} "
            "may be another model's. Rename that folder, or choose another --out."
        )
    target = sample or len(listed) or len(candidate.videos)
    for task, number in sorted(candidate.videos, key=lambda key: derive_seed(0, key[0].id, key[1])):
        path, key = candidate.videos[task, number].resolve(), (task.id, number)
        if task.id in tasks:
            task = _with_same_wording(tasks[task.id], task)
        if key in listed:  # the video may have moved
            listed[key] = listed[key].model_copy(update={"path": path})
        elif len(listed) < target:
            listed[key] = StoredVideo.of(task.id, number, path)
        if key in listed:
            tasks[task.id] = task
    return RatedModel(
        name=model_folder_name(candidate.name),
        caveats=list(dict.fromkeys([*(earlier.caveats if earlier else []), *candidate.caveats])),
        tasks=[StoredTask.of(tasks[id_]) for id_ in sorted(tasks)],
        videos=[listed[key] for key in sorted(listed)],
    )


def _with_same_wording(earlier: Task, task: Task) -> Task:
    """All raters must read the same words. A translation may be added, but not changed."""
    merged = replace(task, chinese={**earlier.chinese, **task.chinese})
    changes = {
        "checklist": task.checklist != earlier.checklist,
        "instruction": task.instruction != earlier.instruction,
        "Chinese checklist": not earlier.chinese.items() <= merged.chinese.items(),
    }
    for part, has_changed in changes.items():
        if has_changed:
            raise InputError(
                f"The {part} of {task.id} has changed since the study began. Choose another --out."
            )
    return merged


def _refuse_changed_videos(study: Study) -> None:
    for video in (video for model in study.models for video in model.videos):
        if not video.path.is_file():
            raise InputError(
                f"{video.path} no longer exists. If the results have moved, give their new path."
            )
        if not video.is_at(video.path):
            raise InputError(
                f"{video.path} has changed, and is not the video of this study. "
                "Choose another --out."
            )
