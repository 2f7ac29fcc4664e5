"""A sample is one video of a task, with its verdicts. A task can have several samples.

This module also knows where a sample's files are.
"""

import re
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.origin import VideoFile, VideoOrigin
from labinstruct.reward.evaluator import Outcome
from labinstruct.reward.scoring import Score, score
from labinstruct.reward.verdict_files import Stored, VerdictFile
from labinstruct.reward.verdicts import Answer, Failure
from labinstruct.seeds import derive_seed

MAX_SAMPLES = 64
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm")

Metrics: TypeAlias = dict[str, float]
"""The nine metrics of `Score` by name, from 0 to 100."""


def percent(one: Score) -> Metrics:
    return {name: 100 * value for name, value in asdict(one).items()}


@dataclass(frozen=True)
class Sample:
    task: Task
    number: int
    """Its number among the task's samples, from 1."""
    outcome: Outcome
    origin: VideoOrigin | None = None
    """The video that the verdicts are about."""
    stored: Stored | None = None
    """The verdict file's content, even if it is outdated."""
    video: VideoFile | None = None
    """The video as it is now."""
    was_asked: bool = True
    """False if only --data lists it, and no judge or rater has had it."""

    @property
    def name(self) -> str:
        return sample_name(self.task.id, self.number)

    @property
    def answers(self) -> list[Answer]:
        return [] if isinstance(self.outcome, Failure) else self.outcome

    @property
    def failure(self) -> str | None:
        return self.outcome.reason if isinstance(self.outcome, Failure) else None

    @property
    def is_unchecked(self) -> bool:
        """Whether it has verdicts that do not record which video they are about."""
        return bool(self.answers) and not (self.stored.video_origin if self.stored else self.origin)

    @cached_property
    def metrics(self) -> Metrics | None:
        """None if the video is unjudged."""
        return percent(score(self.answers)) if self.answers else None


def sample_numbers(count: int) -> range:
    if not 1 <= count <= MAX_SAMPLES:
        raise InputError(f"The number of samples is {count}. Use 1 to {MAX_SAMPLES}.")
    return range(1, count + 1)


def sample_folder(folder: Path, number: int) -> Path:
    """Sample 1 is in `folder`, as in the official tools. Sample N is in `folder/sample-N`."""
    return folder if number == 1 else folder / f"sample-{number}"


def video_path(folder: Path, task: Task) -> Path:
    return folder / task.id / "video.mp4"


def folder_of(video: Path) -> Path:
    """Return the folder in which `find_video` finds this video."""
    return video.parent.parent if video.stem == "video" else video.parent


def find_video(folder: Path, task: Task) -> Path:
    """Find `<task>/video.mp4` (a generated video) or `<task>.mp4` (a reference clip).

    If neither exists, return the path that a generated video would have.
    """
    candidates = (
        folder / f"{stem}{spelling}"
        for stem in (f"{task.id}/video", task.id)
        for suffix in VIDEO_SUFFIXES
        for spelling in (suffix, suffix.upper())
    )
    return next((path for path in candidates if path.is_file()), video_path(folder, task))


def verdict_file(folder: Path, task: Task) -> VerdictFile:
    return VerdictFile(folder / f"{task.id}.json", task)


def sample_name(task_id: str, number: int) -> str:
    return (sample_folder(Path(), number) / task_id).as_posix()


def sample_seed(seed: int, number: int) -> int:
    return seed if number == 1 else derive_seed(seed, "sample", number)


def samples_in(folder: Path) -> int:
    """Return the number of samples per task that `folder` holds."""
    found = (re.fullmatch(r"sample-([0-9]+)", path.name) for path in folder.glob("sample-*/"))
    return max((int(match[1]) for match in found if match), default=1)
