"""Choose the clips from which supervised training can learn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import av

from labinstruct.caveats import Caveat, overruled
from labinstruct.data.folder import reference_clip, short_list
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.train.config import Recipe
from labinstruct.train.objective_settings import MAX_SPEED_RATIO
from labinstruct.train.own_videos import best_videos
from labinstruct.video.decoding import VideoError, decode, opened, video_stream

# If fewer clips than this share fit, the settings are wrong, and not the clips.
MIN_SHARE_LEFT = 0.1


@dataclass(frozen=True)
class Clips:
    """A whole clip is fitted to its video's frames, so a longer one is learnt at a higher speed."""

    tasks: list[Task]
    """The tasks that are trained on."""
    files: Mapping[str, Path]
    """Their clips, by id."""
    without_clip: int
    left_out: Mapping[str, str]
    """The lengths of each clip that does not fit and of its video, in words, by the task's id."""
    caveats: list[Caveat]

    @classmethod
    def of(cls, tasks: Sequence[Task], files: Mapping[str, Path], recipe: Recipe) -> Self:
        """Some of `tasks` have no file. The recipe has the model's defaults."""
        found, rollout = [task for task in tasks if task.id in files], recipe.rollout
        limit: float = recipe.objective_settings.max_speed_ratio
        kept, left_out, unusual = [], {}, 0
        for task in found:
            clip = _seconds(files[task.id])
            video = rollout.frames_of(task) / (rollout.fps or 1)
            if max(clip, video) > limit * min(clip, video):
                left_out[task.id] = f"{clip:.3g} s for a video of {video:.3g} s"
                continue
            kept.append(task)
            unusual += max(clip, video) > MAX_SPEED_RATIO * min(clip, video)
        if len(kept) < MIN_SHARE_LEFT * len(found):
            named = short_list([f"{id_} ({lengths})" for id_, lengths in left_out.items()])
            raise InputError(
                f"{len(left_out):,} of {len(found):,} reference clips would be learnt at the wrong "
                f"speed, by over sft.max_speed_ratio ({limit:g}): {named}. Cut them again, correct "
                "their levels, or set rollout.frames to their length."
            )
        text = (
            f"sft.max_speed_ratio is {limit:g}, so {unusual:,} reference clip(s) were learnt over "
            f"{MAX_SPEED_RATIO:g} times too fast or too slowly."
        )
        used, marks = {task.id: files[task.id] for task in kept}, [overruled(text)] * bool(unusual)
        return cls(kept, used, len(tasks) - len(found), left_out, marks)

    def describe(self) -> list[str]:
        return [
            f"Supervised training uses {len(self.tasks):,} tasks, and leaves out "
            f"{self.without_clip:,} that have no clip to learn from.",
            *(
                f"It also leaves out {id_}, whose clip lasts {s}."
                for id_, s in self.left_out.items()
            ),
        ]


def find_clips(
    recipe: Recipe, tasks: Sequence[Task], held_out: Mapping[str, Sequence[Task]]
) -> dict[str, Path]:
    """Return the clip of each task that has one, by its id."""
    if recipe.data.clips:
        share: float = recipe.objective_settings.best_share
        return best_videos(Path(recipe.data.clips), tasks, held_out, share)
    named = {task.id: reference_clip(Path(recipe.data.train), task) for task in tasks}
    if not (found := {id_: file for id_, file in named.items() if file.is_file()}):
        raise InputError(
            f"Supervised training needs reference clips, such as {named[tasks[0].id]}, but no "
            "training task has one. Add them, set data.clips, or choose another train.objective."
        )
    return found


def _seconds(clip: Path) -> float:
    try:
        with opened(clip) as container:
            next(decode(container), None)
            stream = video_stream(container)
            if stream.duration and stream.time_base:  # a sound track may be longer
                return float(stream.duration * stream.time_base)
            return (container.duration or 0) / av.time_base
    except VideoError as error:
        raise InputError(f"{error}. Replace or remove this clip.") from None
