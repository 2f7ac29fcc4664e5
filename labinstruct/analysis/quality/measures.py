"""The quality measures of one video."""

from collections.abc import Callable
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from labinstruct.models.settings import MAX_FRAMES
from labinstruct.schema import Record
from labinstruct.video.clip import Clip
from labinstruct.video.decoding import VideoError, decode, filtered, opened, video_stream
from labinstruct.video.sampling import JUDGE_FPS

SIDE = 224
"""Frames are resized to this square, which DINOv2 was trained on. A crop would hide the edges."""

Pixels: TypeAlias = NDArray[np.uint8]
Encoder: TypeAlias = Callable[[Pixels], NDArray[np.float32]]
"""Takes frames [T, SIDE, SIDE, 3], and returns their embeddings [T, D] of unit length."""


class Quality(Record):
    consistency: float
    """100 times the mean cosine similarity of the first frame's embedding and the later ones."""
    flicker: float
    """The mean change of a pixel that the next frame takes back, in % of the pixel's range."""
    motion: float
    """The mean change of a pixel in a quarter of a second, in % of the pixel's range."""


MEASURES = tuple(Quality.model_fields)


def measure(video: Path, encode: Encoder) -> Quality:
    clip = _resized(video)
    times = np.arange(0, len(clip.pixels) - 0.5, max(1, clip.fps / JUDGE_FPS))
    sampled = clip.pixels[times.round().astype(int)]
    if len(clip.pixels) < 3 or len(sampled) < 2:
        raise VideoError(f"{video} is too short: it needs three frames and a quarter of a second")
    embeddings = encode(sampled)
    triples = zip(clip.pixels, clip.pixels[1:], clip.pixels[2:], strict=False)
    return Quality(
        consistency=100 * float(np.mean(embeddings[1:] @ embeddings[0])),
        flicker=fmean(_flicker(*triple) for triple in triples),
        motion=fmean(_distance(*pair) for pair in pairwise(sampled)),
    )


def _flicker(before: Pixels, frame: Pixels, after: Pixels) -> float:
    """In a fade or at a moving edge, a pixel stays between its values before and after."""
    return _distance(frame, frame.clip(np.minimum(before, after), np.maximum(before, after)))


def _distance(first: Pixels, second: Pixels) -> float:
    return float(np.abs(first.astype(np.int16) - second).mean()) * 100 / 255


def _resized(video: Path) -> Clip:
    resizing = [("scale", f"{SIDE}:{SIDE}:flags=area"), ("format", "rgb24")]
    with opened(video) as container:
        frames = islice(filtered(decode(container), [], resizing), MAX_FRAMES + 1)
        pixels = np.stack([frame.to_ndarray() for frame in frames]).astype(np.uint8, copy=False)
        if len(pixels) > MAX_FRAMES:
            raise VideoError(f"it has more than the limit of {MAX_FRAMES} frames")
        return Clip(pixels, float(video_stream(container).guessed_rate or JUDGE_FPS))
