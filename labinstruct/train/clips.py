"""Choose the reference clips from which supervised training can learn."""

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
from labinstruct.video.decoding import VideoError, decode, opened, video_stream

# If fewer clips than this share fit, the settings are wrong, and not the clips.
MIN_SHARE_LEFT = 0.1


@dataclass(frozen=True)
class Clips:
    """A whole clip is fitted to its video's frames, so a longer one is learnt at a higher speed."""

    tasks: list[Task]
    """The tasks that are trained on."""
    without_clip: int
    left_out: Mapping[str, str]
    """The lengths of each clip that does not fit and of its video, in words, by the task's id."""
    caveats: list[Caveat]

    @classmethod
    def of(cls, found: Sequence[Task], among: int, recipe: Recipe) -> Self:
        """`found` are the tasks that have a clip. The recipe has the model's defaults."""
        data, rollout = Path(recipe.data.train), recipe.rollout
        limit: float = recipe.objective_settings.max_speed_ratio
        kept, left_out, unusual = [], {}, 0
        for task in found:
            clip = _seconds(reference_clip(data, task))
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
        return cls(kept, among - len(found), left_out, [overruled(text)] if unusual else [])

    def describe(self) -> list[str]:
        return [
            f"Supervised training uses {len(self.tasks):,} tasks, and leaves out "
            f"{self.without_clip:,} that have no clip in video_clips/.",
            *(
                f"It also leaves out {id_}, whose clip lasts {s}."
                for id_, s in self.left_out.items()
            ),
        ]


def with_reference_clips(tasks: Sequence[Task], data: Path) -> list[Task]:
    if not (found := [task for task in tasks if reference_clip(data, task).is_file()]):
        raise InputError(
            f"Supervised training needs reference clips, such as {reference_clip(data, tasks[0])}, "
            "but no training task has one. Add them, or choose another train.objective."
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
