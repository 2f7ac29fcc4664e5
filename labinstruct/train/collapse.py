"""Signs, from the pixels alone, that a model has found a way to please its judge."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from labinstruct.video.clip import Clip

FRAMES, SIDE = 9, 32
SIGNS = ("motion", "drift", "diversity")


def glance(clip: Clip) -> NDArray[np.float32]:
    """A few small frames from first to last, with values from 0 to 100."""
    times = np.unique(np.linspace(0, len(clip.pixels) - 1, FRAMES).round().astype(int))
    pictures = (Image.fromarray(clip.pixels[time]) for time in times)
    small = [picture.resize((SIDE, SIDE), Image.Resampling.BOX) for picture in pictures]
    return np.asarray(small, np.float32) * np.float32(100 / 255)


def signs(glances: Sequence[NDArray[np.float32]]) -> dict[str, float]:
    """Of one group. Each is a mean absolute difference of pixels."""
    if len(glances) < 2 or len(glances[0]) < 2:
        return {}
    videos = np.stack(glances)
    differences = np.diff(videos, axis=1), videos[:, -1] - videos[:, 0], np.diff(videos, axis=0)
    return {sign: float(np.abs(d).mean()) for sign, d in zip(SIGNS, differences, strict=True)}
