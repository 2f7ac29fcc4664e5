"""Metrics of the pixels alone, which show when a model has found a way to please its judge."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from labinstruct.video.clip import Clip

FRAMES, SIDE = 9, 32

Thumbnails: TypeAlias = NDArray[np.float32]
"""A few small frames of a video, from its first to its last, with values from 0 to 100."""


def thumbnails(clip: Clip) -> Thumbnails:
    times = np.unique(np.linspace(0, len(clip.pixels) - 1, FRAMES).round().astype(int))
    pictures = (Image.fromarray(clip.pixels[time]) for time in times)
    small = [picture.resize((SIDE, SIDE), Image.Resampling.BOX) for picture in pictures]
    return np.asarray(small, np.float32) * np.float32(100 / 255)


def collapse_metrics(group: Sequence[Thumbnails]) -> dict[str, float]:
    """Each metric is a mean absolute difference of pixels within one group."""
    if len(group) < 2 or len(group[0]) < 2:
        return {}
    videos = np.stack(group)  # [videos, frames, height, width, 3]
    differences = {
        "motion": np.diff(videos, axis=1),
        "drift": videos[:, -1] - videos[:, 0],
        "diversity": np.diff(videos, axis=0),
    }
    return {name: float(np.abs(difference).mean()) for name, difference in differences.items()}
