"""Pick the frames that the official judge sees, with ffmpeg's own `fps` filter."""

import io
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from labinstruct.video.clip import MIN_ENCODED_SIDE, Clip
from labinstruct.video.decoding import (
    SQUARE,
    VideoError,
    decode,
    filtered,
    jpegs,
    opened,
    pixel_aspect,
)

JUDGE_FPS = 4
MAX_FRAMES = 128
JPEG_QSCALE = 3
MAX_SECONDS = 3600
GENERATED_PIXELS = 864 * 480


@dataclass(frozen=True)
class Frames:
    """The frames that a judge sees, as full-size JPEG pictures in order of time."""

    jpegs: tuple[bytes, ...]
    fps: float

    @property
    def size(self) -> tuple[int, int]:
        return Image.open(io.BytesIO(self.jpegs[0])).size

    def images(self) -> list[Image.Image]:
        return [Image.open(io.BytesIO(jpeg)).convert("RGB") for jpeg in self.jpegs]


@runtime_checkable
class VideoReader(Protocol):
    """The part of `decord.VideoReader` that this module uses."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Any: ...
    def get_frame_timestamp(self, indices: Any) -> Any: ...


Video: TypeAlias = Path | bytes | Clip | Frames


def as_video(video: Any, fps: float | None) -> Video:
    """Convert a path, a decord reader or pixels into a form that another thread can use safely."""
    if isinstance(video, str | os.PathLike):
        return Path(video)
    if isinstance(video, VideoReader):
        return _sample_reader(video)
    return Clip.of(video, fps)


def sample(video: Video) -> Frames:
    """Take four frames per second, or fewer if that would give more than 128 frames."""
    if isinstance(video, Frames):
        return video
    # A clip is encoded first, so that the judge sees the same pixels in training and evaluation.
    with opened(video.to_mp4() if isinstance(video, Clip) else video) as container:
        seconds = (container.duration or 0) / av.time_base
        return _pick(decode(container), seconds, pixel_aspect(container))


def read_pixels(video: Video, size: tuple[int, int] | None, area: int = 0) -> NDArray[np.uint8]:
    """Return all frames as they are after encoding, but at the (width, height) that they had.

    A tiny video was enlarged to be encoded. Without `size`, its greatest `area` undoes that.
    """
    if isinstance(video, Frames):
        raise VideoError("a term that reads pixels takes a path or frames, but no decord reader")
    with opened(video.to_mp4() if isinstance(video, Clip) else video) as container:
        shown = filtered(decode(container), [], [], pixel_aspect(container))
        pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in shown])
    _, height, width, _ = pixels.shape
    if not size and min(height, width) < 2 * MIN_ENCODED_SIDE:
        smaller = [(width // n, height // n) for n in range(1, 65) if width % n == height % n == 0]
        size = next((each for each in smaller if math.prod(each) <= area), None)
    scale = height // (size := size or (width, height))[1]
    return np.ascontiguousarray(pixels[:, ::scale, ::scale][:, : size[1], : size[0]], np.uint8)


def shrunk(frames: Frames) -> Frames:
    """Reduce frames to the size of a generated video. A camera's would cost far more tokens."""
    if (scale := math.sqrt(GENERATED_PIXELS / math.prod(frames.size))) >= 1:
        return frames
    width, height = (max(1, round(side * scale)) for side in frames.size)

    def smaller(picture: Image.Image) -> bytes:
        picture.resize((width, height)).save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    return Frames(tuple(smaller(Image.open(io.BytesIO(j))) for j in frames.jpegs), frames.fps)


def evenly_spaced(
    video: Path, count: int, fit: Callable[[Image.Image], Image.Image]
) -> NDArray[np.uint8]:
    """Return `count` frames from the first to the last, [count, height, width, 3]."""
    with opened(video) as container:
        times = np.array([frame.time for frame in decode(container)])
    if not len(times):
        raise VideoError(f"{video} has no frames")
    wanted = np.linspace(times[0], times[-1], count)
    nearest = np.abs(wanted[:, None] - times).argmin(axis=1).tolist()
    with opened(video) as container:
        shown = filtered(decode(container), [], [("format", "rgb24")], pixel_aspect(container))
        pictures = {n: fit(frame.to_image()) for n, frame in enumerate(shown) if n in nearest}
    return np.stack([np.asarray(pictures[n]) for n in nearest])


def frame_count(seconds: float) -> int:
    """How many frames `sample` takes from a video of this length."""
    return min(MAX_FRAMES, math.floor(seconds * JUDGE_FPS + 0.5))


def _sample_reader(reader: VideoReader) -> Frames:
    tick = Fraction(1, 90_000)
    spans = np.asarray(reader.get_frame_timestamp(range(len(reader))), dtype=np.float64)
    ticks = np.rint((spans - spans[0, 0]) * tick.denominator).astype(int).tolist()

    def frames() -> Iterator[av.VideoFrame]:
        for index, (start, end) in enumerate(ticks):
            picture = reader[index]  # decord's own array, or a tensor under its torch bridge
            pixels = picture.asnumpy() if hasattr(picture, "asnumpy") else picture.cpu().numpy()
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.time_base, frame.pts, frame.duration = tick, start, end - start
            yield frame

    return _pick(frames(), float(ticks[-1][1] * tick))


def _pick(frames: Iterator[av.VideoFrame], seconds: float, aspect: Fraction = SQUARE) -> Frames:
    if seconds > MAX_SECONDS:
        raise VideoError(f"it is longer than the limit of {MAX_SECONDS} seconds")
    fps = MAX_FRAMES / seconds if seconds * JUDGE_FPS > MAX_FRAMES else JUDGE_FPS
    pictures = tuple(jpegs(frames, [("fps", f"fps={fps}:start_time=0")], JPEG_QSCALE, aspect))
    if not pictures:
        raise VideoError(f"it is too short to hold a frame at {JUDGE_FPS} frames a second")
    if len(pictures) > MAX_FRAMES + 1:
        raise VideoError(
            f"it is over {MAX_FRAMES // JUDGE_FPS} seconds long, but its header does not say so"
        )
    return Frames(pictures[:MAX_FRAMES], fps)
