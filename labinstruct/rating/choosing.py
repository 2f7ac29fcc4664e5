"""Which videos a study has. Those that are in it stay in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from labinstruct.benchmark.folder import short_list
from labinstruct.benchmark.task import Task
from labinstruct.caveats import (
    Caveat,
)
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import ListedTask
from labinstruct.eval.study import ListedVideo, Study, Subject, subject_name
from labinstruct.files import sampled_digest, sole_use
from labinstruct.seeds import derive_seed

MAX_VIDEOS = 10_000


@dataclass(frozen=True)
class Offer:
    """All the videos of one model."""

    name: str
    videos: Mapping[tuple[Task, int], Path]
    """By task and number."""
    caveats: Sequence[Caveat]


def open_study(out: Path, offers: Sequence[Offer], sample: int | None) -> Study:
    """Begin the study in `out`, or add to it."""
    if not Study.saved_in(out) and (not offers or any(out.glob("[!.]*"))):
        raise InputError(f"{out} holds no study. Name the videos to rate, and a new --out.")
    if len({subject_name(offer.name).casefold() for offer in offers}) < len(offers):
        raise InputError(
            f"Two of {short_list([o.name for o in offers])} have one name. Rename one."
        )
    with sole_use(out / ".lock", f"Another process is adding to {out}. Try again."):
        study = Study.saved_in(out) or Study(out, [])
        subjects = {subject.name: subject for subject in study.subjects}
        for offer in offers:
            name = subject_name(offer.name)
            subjects[name] = _extended(subjects.get(name), offer, sample)
        if (count := sum(len(subject.videos) for subject in subjects.values())) > MAX_VIDEOS:
            raise InputError(
                f"{count:,} videos are over the limit of {MAX_VIDEOS:,}. Use --sample."
            )
        study = Study(out, list(subjects.values()))
        _refuse_changed_videos(study)
        study.save()
    return study


def _extended(earlier: Subject | None, offer: Offer, sample: int | None) -> Subject:
    """The draw depends on the task alone, so that models are rated on the same ones."""
    listed = {(video.task, video.number): video for video in earlier.videos} if earlier else {}
    tasks = dict(earlier.task_by_id) if earlier else {}
    wanted = sample or len(listed) or len(offer.videos)
    for task, number in sorted(offer.videos, key=lambda key: derive_seed(0, key[0].id, key[1])):
        path, key = offer.videos[task, number].resolve(), (task.id, number)
        if task.id in tasks and tasks[task.id].checklist != task.checklist:
            raise InputError(f"The checklist of {task.id} has changed. Choose another --out.")
        if key in listed:  # it may have moved
            listed[key] = listed[key].model_copy(update={"path": path})
        elif len(listed) < wanted:
            digest = sampled_digest(path)
            listed[key] = ListedVideo(task=task.id, number=number, path=path, digest=digest)
        if key in listed:
            tasks[task.id] = task
    return Subject(
        name=subject_name(offer.name),
        caveats=list(offer.caveats),
        tasks=[ListedTask.of(tasks[id_]) for id_ in sorted(tasks)],
        videos=[listed[key] for key in sorted(listed)],
    )


def _refuse_changed_videos(study: Study) -> None:
    for video in (video for subject in study.subjects for video in subject.videos):
        if not video.path.is_file():
            raise InputError(f"{video.path} is gone. Name the results again, where they now are.")
        if sampled_digest(video.path) != video.digest:
            raise InputError(f"{video.path} is not the video of this study. Choose another --out.")
