"""Generate `<task>/video.mp4` for each task, and resume where an earlier attempt stopped."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

from labinstruct.background import Background
from labinstruct.caveats import OTHER_INSTRUCTIONS, Caveat
from labinstruct.data.task import Task
from labinstruct.distributed.world import Job, World, video_cost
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
from labinstruct.models.settings import GenerationSettings
from labinstruct.origin import META, differences, maker_in, read_meta, was_replaced
from labinstruct.progress import track
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import validate
from labinstruct.seeds import derive_seed
from labinstruct.video.clip import Clip

FORMAT = 1
MAX_CLIPS_WAITING = 2


@dataclass(frozen=True)
class VideoFolder:
    """A folder that needs one video of each task."""

    path: Path
    tasks: Sequence[Task]
    seed: int
    when_done: Callable[[Task], None]
    """One rank calls it for each task, in a thread, once the video exists or has failed."""

    def request(self, task: Task) -> VideoRequest:
        """A video's noise depends only on the seed and on its task's id."""
        return VideoRequest(
            task, derive_seed(self.seed, "evaluation", task.id), self.path / task.id
        )


def count_missing(generator: Generator, folders: Iterable[Path], tasks: Sequence[Task]) -> int:
    """Count the videos that are still to be made. If there are any, the model must fit here."""
    missing = sum(not video_path(folder, task).exists() for folder in folders for task in tasks)
    if missing:
        generator.require_room()
    return missing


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
    guiding = {key: found.get(key) for key in ("guidance", "negative_prompt")}
    return ResumeInfo(
        found.get("model", ""),
        found.get("revision"),
        found.get("defaults") or 1,
        renames_loras=bool(found.get("renames_loras")),
        video=validate(GenerationSettings, guiding, meta),
    )


def generate_videos(generator: Generator, folders: Sequence[VideoFolder], world: World) -> None:
    """Make the videos that are missing. All ranks call this together, and share the work."""
    exists = world.broadcast(lambda: _existing_videos(generator, folders))
    videos = [(folder, task) for folder in folders for task in folder.tasks]
    missing = [n for n in range(len(videos)) if not exists[n]]

    with Background(MAX_CLIPS_WAITING) as background:
        for folder, task in world.assign([*compress(videos, exists)]):
            background.submit(folder.when_done, task)
        if not missing:
            return

        jobs = []
        for number in world.assign(missing):
            folder, task = videos[number]
            # A refused task makes no passes, and the ranks that share its turn would wait for ever.
            if world.is_sharded and (refusal := generator.refusal(task)):
                background.submit(_save, generator, folder, folder.request(task), refusal)
            else:
                jobs.append(Job((number,), video_cost(generator.params(task).frames), None, number))

        destinations: dict[Path, VideoFolder] = {}

        def requests() -> Iterator[VideoRequest]:
            for number, is_padding in world.distribute(jobs):
                folder, task = videos[number]
                request = folder.request(task)
                if not is_padding:
                    destinations[request.folder] = folder
                yield request

        results = generator.generate_all(requests())
        for request, video in track(results, "Generating", math.ceil(len(missing) / world.size)):
            if destination := destinations.get(request.folder):
                background.submit(_save, generator, destination, request, video)


def _existing_videos(generator: Generator, folders: Sequence[VideoFolder]) -> list[bool]:
    for folder in folders:
        refuse_other_videos(generator, folder.tasks, folder.path, folder.seed)
        require_writable(folder.path)
    return [video_path(folder.path, task).exists() for folder in folders for task in folder.tasks]


def _save(
    generator: Generator,
    folder: VideoFolder,
    request: VideoRequest,
    video: Clip | bytes | GenerationFailed,
) -> None:
    task = request.task
    failure = _failure_file(folder.path, task)
    if isinstance(video, GenerationFailed):
        write_text(failure, Failure.of(video).reason + "\n")
    else:
        caveats = [caveat.model_dump(mode="json") for caveat in video_caveats(generator, [task])]
        with staged(video_path(folder.path, task)) as stage:  # so that no video lacks its record
            stage.write_bytes(video.to_mp4() if isinstance(video, Clip) else video)
            own = {"task_seed": request.seed, "video": sampled_digest(stage), "caveats": caveats}
            write_json(request.folder / META, expected_meta(generator, task, folder.seed) | own)
        failure.unlink(missing_ok=True)
    folder.when_done(task)


def _failure_file(folder: Path, task: Task) -> Path:
    return video_path(folder, task).with_suffix(".failed")


def refuse_other_videos(
    generator: Generator, tasks: Sequence[Task], folder: Path, seed: int
) -> None:
    """Refuse a folder that holds a video of another origin, even one of another task.

    Keeping it would mix two models in one score, and replacing it would destroy the user's work.
    """
    if not tasks or not (videos := sorted(folder.glob("*/video.mp4"))):
        return
    by_id = {task.id: task for task in tasks}
    maker = maker_in(expected_meta(generator, tasks[0], seed))
    for video in videos:
        if (found := read_meta(video)) is None:
            raise InputError(
                f"{video.parent} holds a video from another tool. Choose another --out."
            )
        check_format(video.with_name(META), found["format"], FORMAT)
        if was_replaced(video, found):
            raise InputError(
                f"{video} was replaced after it was generated. Remove it, or choose another --out."
            )
        if task := by_id.get(video.parent.name):
            expected = expected_meta(generator, task, seed)
        else:
            expected = dict.fromkeys(maker_in(found)) | maker | {"seed": seed}
        if changed := differences(found, expected):
            raise InputError(
                f"{video.parent} holds a video made with {changed}. "
                "Choose another --out, or remove that video."
            )


def expected_meta(generator: Generator, task: Task, seed: int) -> dict[str, Any]:
    # The usual value is null, so that older records, which lack the key, match.
    rewritten = {"other_instructions": task.is_rewritten or None}
    return {"format": FORMAT, "seed": seed, **generator.provenance(task), **rewritten}


def video_caveats(generator: Generator, tasks: Sequence[Task]) -> list[Caveat]:
    caveats = generator.caveats(tasks)
    if any(task.is_rewritten for task in tasks):
        caveats = [*caveats, OTHER_INSTRUCTIONS]
    return caveats
