"""Choose the videos of a figure that shows each result's frames on a few tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np
from PIL import Image

from labinstruct.data.task import Level, Task
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Sample, find_video, sample_folder
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import sample as sample_frames

FRAMES = 5
MAX_TASKS = 8


@dataclass(frozen=True)
class Strip:
    """Some of the frames that the judge saw of one video."""

    name: str
    overall: float | None
    frames: Sequence[Image.Image]
    times: Sequence[float]
    """Each frame's time in seconds."""


def strips_of(results: Sequence[EvalResult], ids: Sequence[str]) -> list[tuple[Task, list[Strip]]]:
    """Return a strip of each result for each task."""
    if len(ids) > MAX_TASKS:
        raise InputError(f"--tasks names {len(ids)} tasks. A figure holds at most {MAX_TASKS}.")
    blocks = []
    for id_ in ids:
        if lacking := [result.name for result in results if id_ not in _shown_samples(result)]:
            raise InputError(f"{lacking[0]} lacks the task {id_}. Choose other --tasks.")
        samples = [_shown_samples(result)[id_] for result in results]
        if len({sample.task.checklist for sample in samples}) > 1:
            raise InputError(f"{id_} is not one task in all the results. Choose other --tasks.")
        blocks.append((samples[0].task, list(map(_strip, results, samples))))
    return blocks


def median_tasks(results: Sequence[EvalResult]) -> list[str]:
    """Return each level's task with the median gain of the last result over the first.

    The task with the largest gain would flatter the model. Many tasks tie at a gain of 0, both
    solved and unsolved ones, so the last result's median score decides among them.
    """
    overalls = [
        {id_: s.metrics["overall"] for id_, s in _shown_samples(result).items() if s.metrics}
        for result in results
    ]
    gains = {}
    for task in results[0].tasks:
        if all(task.id in each for each in overalls):
            before = overalls[0][task.id] if len(results) > 1 else 0
            gains[task] = overalls[-1][task.id] - before
    chosen = []
    for level in Level:
        if tasks := [task for task in gains if task.level is level]:
            median = median_low(gains[task] for task in tasks)
            tied = [(overalls[-1][task.id], task.id) for task in tasks if gains[task] == median]
            _, id_ = sorted(tied)[(len(tied) - 1) // 2]
            chosen.append(id_)
    return chosen


def _shown_samples(result: EvalResult) -> dict[str, Sample]:
    """The first sample of each task, in the first seed."""
    return {sample.task.id: sample for sample in reversed(result.each_seed[0].samples)}


def _strip(result: EvalResult, sample: Sample) -> Strip:
    if not result.videos:
        raise InputError(f"{result.name} has no videos for the figure. Give them with --videos.")
    try:
        frames = sample_frames(find_video(sample_folder(result.videos, sample.number), sample.task))
    except VideoError as error:
        raise InputError(f"{error}. Choose other --tasks for the figure.") from None
    images = frames.images()
    chosen = np.linspace(0, len(images) - 1, FRAMES).round().astype(int)
    overall = sample.metrics["overall"] if sample.metrics else None
    return Strip(result.name, overall, [images[n] for n in chosen], (chosen / frames.fps).tolist())
