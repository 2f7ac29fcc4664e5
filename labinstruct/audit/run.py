"""Run an audit: write the corrupted variants of each clip, and judge them."""

from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Self

import numpy as np

from labinstruct.audit.controls import CONTROLS, MIN_FRAMES, Pixels
from labinstruct.benchmark.folder import load_tasks, spread
from labinstruct.benchmark.groups import source_of
from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.judging import find_video, refuse_other_judges, verdict_file
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.files import write_bytes
from labinstruct.progress import track
from labinstruct.reward.evaluator import Evaluator, Outcome
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdicts import Failure
from labinstruct.seeds import derive_seed
from labinstruct.video.clip import Clip
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import JUDGE_FPS, Frames, sample, shrunk

ORIGINAL, REPEAT = "original", "repeat"
VARIANTS = (ORIGINAL, *CONTROLS, REPEAT)


@dataclass(frozen=True)
class AuditRun:
    out: Path
    tasks: Sequence[Task]
    clips: dict[Task, Path]
    """The reference clips of all tasks, because a control can use the clip of any other task."""

    @classmethod
    def of(cls, data: Path, out: Path, level: str | None, limit: int | None) -> Self:
        folder = data / "video_clips"
        found = {task: find_video(folder, task) for task in load_tasks(data, level)}
        clips = {task: clip for task, clip in found.items() if clip.is_file()}
        if len(clips) < 2:
            raise InputError(
                f"An audit needs at least two reference clips, as {folder}/<task>.mp4, and there "
                f"are {len(clips)}. Run `author` or `data prepare` to write them."
            )
        return cls(out, spread(list(clips), limit), clips)

    def video(self, variant: str, task: Task) -> Path:
        return self.out / (ORIGINAL if variant == REPEAT else variant) / "videos" / f"{task.id}.mp4"

    def verdicts(self, variant: str) -> Path:
        return self.out / variant / "verdicts"

    def refuse_other_judges(self, judge: Identity) -> None:
        for variant in VARIANTS:
            refuse_other_judges(judge, self.tasks, self.verdicts(variant))

    def run(self, evaluator: Evaluator) -> dict[str, Scoreboard]:
        pending: list[Future[Outcome]] = []
        for task in track(self.tasks, "Corrupting clips"):
            files = {variant: verdict_file(self.verdicts(variant), task) for variant in VARIANTS}
            try:
                self._write_variants(task)
            except VideoError as error:
                for file in files.values():
                    file.write_failure(Failure.of(error))
                continue
            pending += [
                evaluator.submit(task, self.video(name, task), file.path, afresh=name == REPEAT)
                for name, file in files.items()
            ]
        for future in track(as_completed(pending), "Judging", len(pending)):
            future.result()
        return {name: Scoreboard.read(self.tasks, self.verdicts(name)) for name in VARIANTS}

    def _write_variants(self, task: Task) -> None:
        """Encode the original like the corrupted clips, so that only their content differs."""
        frames = self._frames(task)
        own, other = (
            _pixels(frames, frames.size),
            _pixels(self._other_task_frames(task), frames.size),
        )
        random = Random(derive_seed(0, "audit", task.id))
        corrupted = {
            name: control.corrupt(own, other, random) for name, control in CONTROLS.items()
        }
        for name, pixels in {ORIGINAL: own, **corrupted}.items():
            write_bytes(self.video(name, task), Clip(pixels, JUDGE_FPS).to_mp4())

    def _frames(self, task: Task) -> Frames:
        frames = shrunk(sample(self.clips[task]))
        if len(frames.jpegs) < MIN_FRAMES:
            raise VideoError(f"{self.clips[task]} is shorter than one second, too short to corrupt")
        return frames

    def _other_task_frames(self, task: Task) -> Frames:
        """Return another task's frames.

        Prefer a task with another instruction, another source video, and the same level.
        """

        def sort_key(other: Task) -> tuple[int, ...]:
            alike = other.instruction == task.instruction, source_of(other) == source_of(task)
            return *alike, other.level != task.level, derive_seed(0, task.id, other.id)

        for other in sorted((other for other in self.clips if other != task), key=sort_key):
            with suppress(VideoError):
                return self._frames(other)
        raise VideoError("no other task's clip can be read")


def _pixels(frames: Frames, size: tuple[int, int]) -> Pixels:
    return np.stack([np.asarray(image.resize(size)) for image in frames.images()])
