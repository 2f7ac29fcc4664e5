"""Generate one video from a photo and a sentence, without a data folder."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from labinstruct.data.task import Level, Task
from labinstruct.distributed.world import World
from labinstruct.errors import InputError
from labinstruct.eval.generating import (
    VideoFolder,
    generate_videos,
    planned_spec,
    refuse_other_videos,
    why_no_video,
)
from labinstruct.eval.rules import REUSE_VIDEO
from labinstruct.eval.samples import video_path
from labinstruct.eval.spec import EvalSpec
from labinstruct.files import locked, remove_whole, write_bytes
from labinstruct.models.base import Generator
from labinstruct.origin import META, VideoFile
from labinstruct.reward.evaluator import Evaluator
from labinstruct.schema import fold

Judging = AbstractContextManager[Evaluator | None]
"""Starts the planner and the judge of stepwise generation, when it is entered."""


def task_of(photo: Path, prompt: str, level: str | None) -> Task:
    """Its id is the photo's name, so a task's first frame gets the noise of that task."""
    if level is not None and fold(level) not in map(fold, Level):
        raise InputError(f"--level is {level!r}. Use L1 or L2.")
    if not prompt.strip():
        raise InputError("--prompt is empty. Say what should happen in the video.")
    task = Task(photo.stem, Level(level or Level.L1), prompt.strip(), (), photo)
    task.photo()
    return task


def work_folder(out: Path) -> Path:
    """It outlasts an interruption, so that no job, plan or pick is paid for twice."""
    return out.with_name(f".{out.name}.unfinished")


def generate_one(
    generator: Generator, task: Task, seed: int, out: Path, world: World, judging: Judging
) -> str | None:
    """Write the video and its record. On the main rank, return the reason if there is no video."""
    record = out.with_name(f"{out.name}.json")
    if world.broadcast(lambda: _is_made(generator, task, seed, out, record)):
        world.close()
        return None

    work = work_folder(out)
    with locked(work) if world.is_main else nullcontext():
        world.broadcast(lambda: refuse_other_videos(generator, [task], work, seed))
        with judging as judge:
            generate_videos(
                generator, [VideoFolder(work, [task], seed, lambda _: None)], world, judge
            )
        world.close()
    if not world.is_main:
        return None
    if reason := why_no_video(work, task):
        return reason
    video = video_path(work, task)
    write_bytes(record, video.with_name(META).read_bytes())
    video.replace(out)
    remove_whole(work)
    return None


def _is_made(generator: Generator, task: Task, seed: int, out: Path, record: Path) -> bool:
    """Say whether `out` is this very video. Any other file is refused, and never replaced."""
    if not out.exists():
        return False
    remedy = "Choose another --out, or remove it."
    if not ((video := VideoFile.read(out, record)) and video.meta):
        raise InputError(f"{out} exists, and `generate` did not make it. {remedy}")
    found = EvalSpec.of_video(task.id, video.meta)
    REUSE_VIDEO.require(out, found, planned_spec(generator, task, seed), remedy)
    return True
