"""Generate `<task>/video.mp4` for each task, and resume where an earlier attempt stopped."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

from labinstruct import migrations
from labinstruct.background import Background
from labinstruct.caveats import OTHER_INSTRUCTIONS, Caveat
from labinstruct.data.task import Task
from labinstruct.distributed.world import Job, World, video_cost
from labinstruct.eval.rules import REUSE_VIDEO
from labinstruct.eval.samples import video_path
from labinstruct.eval.spec import EvalSpec
from labinstruct.eval.stepwise import Chain, StepwiseGenerator
from labinstruct.files import (
    both_digests,
    read_json,
    require_writable,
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
from labinstruct.origin import META, VideoFile
from labinstruct.progress import track
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import validate
from labinstruct.seeds import derive_seed
from labinstruct.video.clip import Clip

MAX_CLIPS_WAITING = 2
ADOPTED = ".adopted.json"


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


def why_no_video(folder: Path, task: Task) -> str | None:
    """Return why generation last failed, or None if the video exists or nothing failed."""
    failure = _failure_file(folder, task)
    if video_path(folder, task).exists() or not failure.exists():
        return None
    return failure.read_text("utf-8", "replace").strip()


def resume_info_in(folder: Path) -> ResumeInfo | None:
    """Return the model and revision that made the videos already in `folder`, if any."""
    file = min(folder.glob(f"*/{META}"), default=None)
    if not (meta := file and migrations.video_meta(file)):
        return None
    guiding = {
        "guidance": meta.get("guidance"),
        "negative_prompt": meta.get("negative_prompt") or None,
    }
    return ResumeInfo(
        meta.get("model", ""),
        meta.get("revision"),
        same_area_families=tuple(meta.get("same_area_families") or ()),
        renames_loras=bool(meta.get("renames_loras")),
        video=validate(GenerationSettings, guiding, file),
        cuts_inputs=bool(meta.get("cuts_inputs")),
    )


def generate_videos(
    generator: Generator,
    folders: Sequence[VideoFolder],
    world: World,
    judge: Evaluator | None = None,
) -> None:
    """Make the videos that are missing. All ranks call this together, and share the work.

    Only stepwise generation needs the `judge`, which picks its segments and meters its planner.
    """
    exists = world.broadcast(lambda: _existing_videos(folders))
    videos = [(folder, task) for folder in folders for task in folder.tasks]
    missing = [n for n in range(len(videos)) if not exists[n]]

    with Background(MAX_CLIPS_WAITING) as background:
        for folder, task in world.assign([*compress(videos, exists)]):
            background.submit(folder.when_done, task)
        if not missing:
            return

        stepwise = generator if isinstance(generator, StepwiseGenerator) else None
        if stepwise:
            generator = stepwise.planned([videos[n][1] for n in missing], judge, world)
        jobs = []
        for number in world.assign(missing):
            folder, task = videos[number]
            # A refused task makes no passes, and the ranks that share its turn would wait for ever.
            if world.is_sharded and (refusal := generator.refusal(task)):
                background.submit(_save, generator, folder, folder.request(task), refusal)
            else:
                clips = stepwise.settings.clips_of(task) if stepwise else 1
                jobs.append(
                    Job((number,), video_cost(generator.params(task).frames), clips, number)
                )

        destinations: dict[Path, VideoFolder] = {}

        def requests() -> Iterator[VideoRequest]:
            for number, is_padding in world.distribute(jobs):
                folder, task = videos[number]
                request = replace(folder.request(task), is_padding=is_padding)
                if not is_padding:
                    destinations[request.folder] = folder
                yield request

        results = generator.generate_all(requests())
        for request, video in track(results, "Generating", math.ceil(len(missing) / world.size)):
            if destination := destinations.get(request.folder):
                background.submit(_save, generator, destination, request, video)


def _existing_videos(folders: Sequence[VideoFolder]) -> list[bool]:
    for folder in folders:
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
            own: dict[str, Any] = {"task_seed": request.seed, "caveats": caveats}
            if isinstance(video, Chain):
                own["plan"] = video.plan
            own["video"], own["video_content"] = both_digests(stage)
            write_json(request.folder / META, expected_meta(generator, task, folder.seed) | own)
        failure.unlink(missing_ok=True)
    folder.when_done(task)


def _failure_file(folder: Path, task: Task) -> Path:
    return video_path(folder, task).with_suffix(".failed")


def refuse_other_videos(
    generator: Generator,
    tasks: Sequence[Task],
    folder: Path,
    seed: int,
    known: Mapping[Path, VideoFile] | None = None,
) -> None:
    """Refuse a folder that holds a video of another system, even one of another task.

    Keeping it would mix two models in one score, and replacing it would destroy the user's work.
    The videos in `known` are not read again.
    """
    by_id = {task.id: task for task in tasks}
    adopted = read_json(folder / ADOPTED) if (folder / ADOPTED).exists() else {}
    for path in sorted(folder.glob("*/video.mp4")):
        video = (known or {}).get(path) or VideoFile.read(path)
        meta = adopted | dict(video.meta) if video and video.meta else {}
        found = EvalSpec.of_video(path.parent.name, meta)
        wanted = planned_spec(generator, by_id.get(path.parent.name, tasks[0]), seed)
        REUSE_VIDEO.require(path, found, wanted, "Choose another --out, or remove that video.")


def adopt_videos(generator: Generator, task: Task, folder: Path) -> None:
    """Videos that do not record all of their system take it from the first that reuses them."""
    system = generator.provenance(task)
    stated = {key: system[key] for key in migrations.NOT_ALWAYS_RECORDED if system.get(key)}
    if (folder / ADOPTED).exists() or not (first := min(folder.glob(f"*/{META}"), default=None)):
        return
    if stated.keys() - migrations.video_meta(first).keys():
        write_json(folder / ADOPTED, stated)


def planned_spec(generator: Generator, task: Task, seed: int) -> EvalSpec:
    return EvalSpec.of_video(task.id, expected_meta(generator, task, seed))


def expected_meta(generator: Generator, task: Task, seed: int) -> dict[str, Any]:
    rewritten = {"other_instructions": task.is_rewritten or None}
    return {
        "format": migrations.META_FORMAT,
        "seed": seed,
        **generator.provenance(task),
        **rewritten,
    }


def video_caveats(generator: Generator, tasks: Sequence[Task]) -> list[Caveat]:
    caveats = generator.caveats(tasks)
    if any(task.is_rewritten for task in tasks):
        caveats = [*caveats, OTHER_INSTRUCTIONS]
    return caveats
