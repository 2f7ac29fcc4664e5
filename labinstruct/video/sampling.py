"""Pick the frames that the official judge sees, with ffmpeg's own `fps` filter."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import av
import av.filter
import numpy as np
from av.container import InputContainer
from PIL import Image

from labinstruct.video.clip import Clip

JUDGE_FPS = 4
MAX_FRAMES = 128
JPEG_QSCALE = 3
MAX_SECONDS = 3600
MAX_PIXELS = 8192 * 4320
# How much sooner than its header says a video may end before it counts as cut off.
END_SLACK_SECONDS = 0.5


class VideoError(Exception):
    """The video is missing or cannot be decoded."""


@dataclass(frozen=True)
class Frames:
    """What a judge sees: full-size JPEG pictures in order of time."""

    jpegs: tuple[bytes, ...]
    fps: float

    def images(self) -> list[Image.Image]:
        return [Image.open(io.BytesIO(jpeg)).convert("RGB") for jpeg in self.jpegs]


@runtime_checkable
class VideoReader(Protocol):
    """What we use of `decord.VideoReader`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Any: ...
    def get_frame_timestamp(self, indices: Any) -> Any: ...


Video: TypeAlias = Path | Clip | Frames


def as_video(video: Any, fps: float | None) -> Video:
    """Whatever a trainer holds, in a form that is safe to hand to another thread."""
    if isinstance(video, str | os.PathLike):
        return Path(video)
    if isinstance(video, VideoReader):
        return _sample_reader(video)
    return Clip.of(video, fps)


def sample(video: Video) -> Frames:
    """Four frames a second, or fewer where that would be over 128 frames."""
    if isinstance(video, Frames):
        return video
    if isinstance(video, Clip):
        # Through the encoder, so that a reward sees the very pixels that a leaderboard would.
        return _sample_file(io.BytesIO(video.to_mp4()), "the video")
    if not video.is_file():
        raise VideoError(f"{video}: no such file")
    return _sample_file(str(video.absolute()), str(video))


def _sample_file(file: str | io.BytesIO, name: str) -> Frames:
    try:
        with av.open(file, "r", metadata_errors="replace") as container:
            return _pick(_decode(container), (container.duration or 0) / av.time_base)
    except (av.FFmpegError, VideoError) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        raise VideoError(f"{name} cannot be read: {reason}") from None


def _decode(container: InputContainer) -> Iterator[av.VideoFrame]:
    """The frames, timed from the start of the file as the ffmpeg program times them."""
    if not container.streams.video:
        raise VideoError("it has no video stream")
    stream = container.streams.video[0]
    if stream.time_base is None or stream.width * stream.height > MAX_PIXELS:
        raise VideoError("it is larger than the limit of 8192 x 4320, or has no timing")
    stream.codec_context.thread_count = 1  # many files are read at once
    start = round(Fraction(container.start_time or 0, av.time_base) / stream.time_base)
    end = 0
    for frame in container.decode(stream):
        if frame.pts is None:
            raise VideoError("its frames have no timestamps; save it as mp4, mov, mkv or webm")
        end = max(end, frame.pts + frame.duration)
        frame.pts -= start
        yield frame

    # Decoders stop quietly at the end of a half-copied file, which would be judged as it is.
    declared = float((stream.duration or 0) * stream.time_base)
    if not declared and len(container.streams) == 1:
        declared = (container.duration or 0) / av.time_base
    if (seconds := float(end * stream.time_base)) < declared - END_SLACK_SECONDS:
        raise VideoError(f"it is cut off at {seconds:.1f} of {declared:.1f} seconds")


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


def _pick(frames: Iterator[av.VideoFrame], seconds: float) -> Frames:
    if seconds > MAX_SECONDS:
        raise VideoError(f"it is longer than the limit of {MAX_SECONDS} seconds")
    if (first := next(frames, None)) is None:
        raise VideoError("it has no frames")
    fps = MAX_FRAMES / seconds if seconds * JUDGE_FPS > MAX_FRAMES else JUDGE_FPS
    filters = [
        ("fps", f"fps={fps}:start_time=0"),
        *_upright(first),
        ("scale", "out_color_matrix=bt601:out_range=full"),
        ("format", "yuvj420p"),
    ]
    jpegs = tuple(_as_jpegs(_filter(first, frames, filters)))
    if not jpegs:
        raise VideoError(f"it is too short to hold a frame at {JUDGE_FPS} frames a second")
    if len(jpegs) > MAX_FRAMES + 1:
        raise VideoError(f"it is over {MAX_FRAMES // JUDGE_FPS} seconds long but does not say so")
    return Frames(jpegs[:MAX_FRAMES], fps)


def _upright(frame: av.VideoFrame) -> list[tuple[str, str | None]]:
    """The filters that apply the quarter turns and mirrors of the file's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    turned = abs(b) > abs(a)
    across, down = (c, b) if turned else (a, d)
    steps = {("transpose", "cclock_flip"): turned, ("hflip", None): across < 0}
    return [step for step, needed in {**steps, ("vflip", None): down < 0}.items() if needed]


def _filter(
    first: av.VideoFrame, rest: Iterable[av.VideoFrame], filters: list[tuple[str, str | None]]
) -> Iterator[av.VideoFrame]:
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:"
        f"time_base={first.time_base}:colorspace={first.colorspace}:range={first.color_range}",
    )
    graph.link_nodes(source, *(graph.add(*step) for step in filters), graph.add("buffersink"))
    graph.configure()
    for frame in chain([first], rest, [None]):
        graph.vpush(frame)
        while True:
            try:
                yield graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                break


def _as_jpegs(frames: Iterable[av.VideoFrame]) -> Iterator[bytes]:
    encoder = av.CodecContext.create("mjpeg", "w")
    encoder.qmin = encoder.qmax = JPEG_QSCALE
    encoder.thread_count = 1
    encoder.pix_fmt = "yuvj420p"
    # Without the flag, each picture would carry the library's version.
    encoder.options = {"flags": "+bitexact"}
    for frame in frames:
        if not encoder.is_open:
            encoder.width, encoder.height = frame.width, frame.height
            encoder.time_base = frame.time_base or Fraction(1, JUDGE_FPS)
        yield from map(bytes, encoder.encode(frame))
