"""Run an audit: write the corrupted variants of each clip, and judge them."""

from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Self

import numpy as np

from labinstruct.data.folder import load_tasks, spread
from labinstruct.data.groups import source_of
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.audit_folder import ORIGINAL, REPEAT, AuditFolder
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.result import EvalResult
from labinstruct.eval.routine import survey
from labinstruct.eval.samples import find_video, verdict_file
from labinstruct.files import write_bytes
from labinstruct.progress import track
from labinstruct.reward.evaluator import Evaluator, Outcome
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdicts import Failure
from labinstruct.seeds import derive_seed
from labinstruct.tools.audit.controls import CONTROLS, MIN_FRAMES, Pixels
from labinstruct.video.clip import Clip
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import JUDGE_FPS, Frames, sample, shrunk

VARIANTS = (ORIGINAL, *CONTROLS, REPEAT)


@dataclass(frozen=True)
class AuditRun:
    folder: AuditFolder
    tasks: Sequence[Task]
    clips: dict[Task, Path]
    """The reference clips of all tasks, because a control can use the clip of any other task."""
    borrowed_from: dict[str, str] = field(default_factory=dict)
    """For each task, the other task whose clip was used. `run` fills it."""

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
        return cls(AuditFolder(out), spread(list(clips), limit), clips)

    def refuse_other_judges(self, judge: Identity) -> None:
        for variant in VARIANTS:
            survey(self._evaluation(variant), judge)

    def run(self, evaluator: Evaluator) -> dict[str, EvalResult]:
        pending: list[Future[Outcome]] = []
        for task in track(self.tasks, "Corrupting clips"):
            files = {name: verdict_file(self.folder.verdicts(name), task) for name in VARIANTS}
            try:
                self._write_variants(task)
            except VideoError as error:
                for file in files.values():
                    file.write_failure(Failure.of(error))
                continue
            for name, file in files.items():
                video = self.folder.video(name, task.id)
                pending.append(evaluator.submit(task, video, file.path, afresh=name == REPEAT))
        for future in track(as_completed(pending), "Judging", len(pending)):
            future.result()
        return {name: self._evaluation(name).read(name) for name in VARIANTS}

    def _evaluation(self, variant: str) -> Evaluation:
        return Evaluation(self.folder.verdicts(variant), self.tasks, is_bare=True)

    def _write_variants(self, task: Task) -> None:
        """Encode the original like the corrupted clips, so that only their content differs."""
        frames = self._frames(task)
        other_task, other_frames = self._other_clip(task)
        self.borrowed_from[task.id] = other_task.id
        own, other = _pixels(frames, frames.size), _pixels(other_frames, frames.size)
        random = Random(derive_seed(0, "audit", task.id))
        corrupted = {
            name: control.corrupt(own, other, random) for name, control in CONTROLS.items()
        }
        for name, pixels in {ORIGINAL: own, **corrupted}.items():
            write_bytes(self.folder.video(name, task.id), Clip(pixels, JUDGE_FPS).to_mp4())

    def _frames(self, task: Task) -> Frames:
        frames = shrunk(sample(self.clips[task]))
        if len(frames.jpegs) < MIN_FRAMES:
            raise VideoError(f"{self.clips[task]} is shorter than one second, too short to corrupt")
        return frames

    def _other_clip(self, task: Task) -> tuple[Task, Frames]:
        """Return another task and its frames.

        Prefer a task with another instruction, another source video, and the same level.
        """

        def sort_key(other: Task) -> tuple[int, ...]:
            alike = other.instruction == task.instruction, source_of(other) == source_of(task)
            return *alike, other.level != task.level, derive_seed(0, task.id, other.id)

        for other in sorted((other for other in self.clips if other != task), key=sort_key):
            with suppress(VideoError):
                return other, self._frames(other)
        raise VideoError("no other task's clip can be read")


def _pixels(frames: Frames, size: tuple[int, int]) -> Pixels:
    return np.stack([np.asarray(image.resize(size)) for image in frames.images()])
