"""Decode and filter frames with PyAV, in the same way as the ffmpeg program."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import av
import av.filter
import numpy as np
from av.container import InputContainer

MAX_PIXELS = 8192 * 4320
# A video counts as truncated if it is shorter than its header says by more than this.
END_SLACK_SECONDS = 0.5

Filter: TypeAlias = tuple[str, str | None]


class VideoError(Exception):
    """The video is missing or cannot be decoded."""


@contextmanager
def opened(video: Path | bytes) -> Iterator[InputContainer]:
    """Open a video. A decoding error inside the block becomes a VideoError that names the file."""
    if isinstance(video, Path) and not video.is_file():
        raise VideoError(f"{video}: no such file")
    file = str(video.absolute()) if isinstance(video, Path) else io.BytesIO(video)
    try:
        with av.open(file, "r", metadata_errors="replace") as container:
            if not container.streams.video:
                raise VideoError("it has no video stream")
            container.streams.video[0].codec_context.thread_count = 1  # videos run in parallel
            yield container
    except (av.FFmpegError, VideoError) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        name = video if isinstance(video, Path) else "the video"
        raise VideoError(f"{name} cannot be read: {reason}") from None


def decode(container: InputContainer) -> Iterator[av.VideoFrame]:
    """The frames, timed from the start of the file as the ffmpeg program times them."""
    stream = container.streams.video[0]
    if stream.time_base is None or stream.width * stream.height > MAX_PIXELS:
        raise VideoError("it is larger than the limit of 8192 x 4320, or has no timing")
    start = round(Fraction(container.start_time or 0, av.time_base) / stream.time_base)
    end = 0
    for frame in container.decode(stream):
        if frame.pts is None:
            raise VideoError("its frames have no timestamps; save it as mp4, mov, mkv or webm")
        end = max(end, frame.pts + frame.duration)
        frame.pts -= start
        yield frame

    # Decoders report no error for a partly copied file, so only a part of it would be judged.
    declared = float((stream.duration or 0) * stream.time_base)
    if not declared and len(container.streams) == 1:
        declared = (container.duration or 0) / av.time_base
    if (seconds := float(end * stream.time_base)) < declared - END_SLACK_SECONDS:
        raise VideoError(f"it is cut off at {seconds:.1f} of {declared:.1f} seconds")


def filtered(
    frames: Iterator[av.VideoFrame], picking: Sequence[Filter], converting: Sequence[Filter]
) -> Iterator[av.VideoFrame]:
    """Apply the `picking` filters, turn the frames upright, and apply the `converting` filters."""
    if (first := next(frames, None)) is None:
        raise VideoError("it has no frames")
    filters = [*picking, *_upright(first), *converting]
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:"
        f"time_base={first.time_base}:colorspace={first.colorspace}:range={first.color_range}",
    )
    graph.link_nodes(source, *(graph.add(*step) for step in filters), graph.add("buffersink"))
    graph.configure()
    for frame in chain([first], frames, [None]):
        graph.vpush(frame)
        while True:
            try:
                yield graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                break


def jpegs(
    frames: Iterator[av.VideoFrame], picking: Sequence[Filter], qscale: int
) -> Iterator[bytes]:
    """Encode frames as full-size JPEG pictures. `qscale` is ffmpeg's `-q:v`."""
    encoder = av.CodecContext.create("mjpeg", "w")
    encoder.qmin = encoder.qmax = qscale
    encoder.thread_count = 1
    encoder.pix_fmt = "yuvj420p"
    # Without the flag, each picture would carry the library's version.
    encoder.options = {"flags": "+bitexact"}
    colours = [("scale", "out_color_matrix=bt601:out_range=full"), ("format", "yuvj420p")]
    for frame in filtered(frames, picking, colours):
        if not encoder.is_open:
            encoder.width, encoder.height = frame.width, frame.height
            encoder.time_base = frame.time_base or Fraction(1)
        yield from map(bytes, encoder.encode(frame))


def _upright(frame: av.VideoFrame) -> list[Filter]:
    """The filters that apply the 90-degree rotations and flips of the file's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    turned = abs(b) > abs(a)
    across, down = (c, b) if turned else (a, d)
    steps: list[Filter] = []
    if turned:
        steps.append(("transpose", "cclock_flip"))
    if across < 0:
        steps.append(("hflip", None))
    if down < 0:
        steps.append(("vflip", None))
    return steps
