"""Generate `<task>/video.mp4` for each task, and resume where an earlier attempt stopped."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from labinstruct.benchmark.task import Task
from labinstruct.distributed.world import World
from labinstruct.errors import InputError
from labinstruct.files import (
    check_format,
    read_json,
    require_writable,
    sampled_digest,
    staged,
    write_json,
    write_text,
)
from labinstruct.models.base import (
    GenerationFailed,
    Generator,
    ResumeInfo,
    VideoRequest,
)
from labinstruct.origin import META, differences, maker_in, read_meta
from labinstruct.progress import track
from labinstruct.reward.verdicts import Failure
from labinstruct.seeds import derive_seed

FORMAT = 1


def video_path(folder: Path, task: Task) -> Path:
    return folder / task.id / "video.mp4"


def why_no_video(folder: Path, task: Task) -> str | None:
    """Return why generation last failed, or None if the video exists or nothing failed."""
    failure = _failure_file(folder, task)
    if video_path(folder, task).exists() or not failure.exists():
        return None
    return failure.read_text("utf-8", "replace").strip()


def resume_info_in(folder: Path) -> ResumeInfo | None:
    """Return the model and revision that made the videos already in `folder`, if any."""
    meta = min(folder.glob(f"*/{META}"), default=None)
    if meta is None or not isinstance(found := read_json(meta), dict):
        return None
    return ResumeInfo(found.get("model", ""), found.get("revision"), found.get("defaults") or 1)


def own_tasks(
    world: World, generator: Generator, tasks: Sequence[Task], folders: Sequence[Path]
) -> list[Task]:
    """Return this rank's tasks: an even share of the frames that `folders` still lack."""
    if world.size == 1:
        return list(tasks)

    def frames_to_make(task: Task) -> int:
        missing = sum(not video_path(folder, task).exists() for folder in folders)
        return missing * generator.params(task).frames

    frames = world.broadcast(lambda: {task.id: frames_to_make(task) for task in tasks})
    # A video that already exists costs 1, because it must still be judged.
    return world.assign(tasks, lambda task: 1 + frames[task.id])


def generate_videos(
    generator: Generator, tasks: Sequence[Task], folder: Path, seed: int
) -> Iterator[Task]:
    """Yield each task as soon as its video is saved or has failed.

    A video's noise depends only on `seed` and on its task's id.
    """
    refuse_other_videos(generator, tasks, folder, seed)
    done = {task.id: task for task in tasks if video_path(folder, task).exists()}
    require_writable(folder)
    yield from done.values()

    requests = [
        VideoRequest(task, derive_seed(seed, "evaluation", task.id), folder / task.id)
        for task in tasks
        if task.id not in done
    ]
    if not requests:
        return
    for request, video in track(generator.generate_all(requests), "Generating", len(requests)):
        failure = _failure_file(folder, request.task)
        if isinstance(video, GenerationFailed):
            write_text(failure, Failure.of(video).reason + "\n")
        else:
            caveats = [each.model_dump(mode="json") for each in generator.caveats([request.task])]
            with staged(video_path(folder, request.task)) as stage:  # no video lacks its record
                stage.write_bytes(video)
                own = {
                    "task_seed": request.seed,
                    "video": sampled_digest(stage),
                    "caveats": caveats,
                }
                write_json(request.folder / META, _expected(generator, request.task, seed) | own)
            failure.unlink(missing_ok=True)
        yield request.task


def _failure_file(folder: Path, task: Task) -> Path:
    return video_path(folder, task).with_suffix(".failed")


def refuse_other_videos(
    generator: Generator, tasks: Sequence[Task], folder: Path, seed: int
) -> None:
    """Refuse a folder that holds a video of another origin, even one of another task.

    Keeping it would mix two models in one score, and replacing it would destroy the user's work.
    """
    by_id = {task.id: task for task in tasks}
    for video in sorted(folder.glob("*/video.mp4")) if tasks else ():
        if (found := read_meta(video)) is None:
            raise InputError(
                f"{video.parent} holds a video from another tool. Choose another --out."
            )
        check_format(video.with_name(META), found["format"], FORMAT)
        if found.get("video") not in (None, sampled_digest(video)):
            raise InputError(
                f"{video} was replaced after it was generated. Remove it, or choose another --out."
            )
        if task := by_id.get(video.parent.name):
            expected = _expected(generator, task, seed)
        else:
            maker = maker_in(generator.provenance(tasks[0]))
            expected = dict.fromkeys(maker_in(found)) | maker | {"seed": seed}
        if changed := differences(found, expected):
            raise InputError(
                f"{video.parent} holds a video made with {changed}. "
                "Choose another --out, or remove that video."
            )


def _expected(generator: Generator, task: Task, seed: int) -> dict[str, Any]:
    return {"format": FORMAT, "seed": seed, **generator.provenance(task)}
