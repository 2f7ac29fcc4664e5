"""Cut a clip and take its first frame, as the official tools do with the ffmpeg program."""

import io
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path

import av
from av.container import InputContainer
from PIL import Image

from labinstruct.video.clip import H264
from labinstruct.video.decoding import (
    END_SLACK_SECONDS,
    VideoError,
    decode,
    filtered,
    jpegs,
    opened,
)

FIRST_FRAME_QSCALE = 2
# Some containers seek too far, to the next key frame. Then the seek is retried this much earlier.
SEEK_MARGIN_SECONDS = (0, 10, 60)
LONGEST_FRAME_SECONDS = 10


def cut_clip(source: Path, start: float, end: float, out: Path) -> None:
    """Write the frames from `start` until `end` seconds as upright, full-size H.264, no audio."""
    with opened(source) as container:
        length = (container.duration or 0) / av.time_base
        if length and end > length + END_SLACK_SECONDS:
            raise VideoError(
                f"it lasts {length:.1f} s, and the cut ends at {end:g}. Is it the right video?"
            )
        # H.264 needs an even width and height.
        steps = [("crop", "trunc(iw/2)*2:trunc(ih/2)*2:0:0"), ("format", "yuv420p")]
        frames = filtered(_frames_between(container, start, end), [], steps)
        _encode(frames, container.streams.video[0].guessed_rate, out)


def first_frame(clip: Path) -> bytes:
    with opened(clip) as container:
        [picture] = jpegs(islice(decode(container), 1), [], FIRST_FRAME_QSCALE)
    return picture


def duration(video: Path) -> float:
    """The length in seconds, or 0 if the file does not state it."""
    with opened(video) as container:
        return (container.duration or 0) / av.time_base


def frame_rate(video: Path) -> float:
    with opened(video) as container:
        return float(container.streams.video[0].guessed_rate or 1)


def picture_at(video: Path, time: float) -> Image.Image:
    with opened(video) as container:
        frames = islice(_frames_between(container, time, time + LONGEST_FRAME_SECONDS), 1)
        [picture] = jpegs(frames, [], FIRST_FRAME_QSCALE)
    return Image.open(io.BytesIO(picture))


def _frames_between(container: InputContainer, start: float, end: float) -> Iterator[av.VideoFrame]:
    last = None
    for frame in _decode_from_before(container, start):
        assert frame.pts is not None and frame.time_base
        # Round to the stream's time base, so that a cut at a frame's time includes that frame.
        first, stop = (round(Fraction(f"{time:.3f}") / frame.time_base) for time in (start, end))
        if frame.pts >= stop:
            return
        if frame.pts >= first and (last is None or frame.pts > last):
            last = frame.pts
            yield frame


def _decode_from_before(container: InputContainer, start: float) -> Iterator[av.VideoFrame]:
    for margin in (*SEEK_MARGIN_SECONDS, start):
        if start:
            target = max(0, start - margin) * av.time_base + (container.start_time or 0)
            container.seek(round(target))
        frames = decode(container)
        first = list(islice(frames, 1))
        if margin >= start or (first and first[0].time <= start):
            break
    return chain(first, frames)


def _encode(frames: Iterator[av.VideoFrame], rate: Fraction | None, out: Path) -> None:
    first = next(frames)
    origin = first.pts or 0
    with av.open(str(out), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, H264)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = first.width, first.height, "yuv420p"
        codec.colorspace, codec.color_range = first.colorspace, first.color_range
        codec.time_base = first.time_base or Fraction(1, av.time_base)
        for frame in chain([first], frames):
            frame.pts = (frame.pts or 0) - origin
            frame.pict_type = av.video.frame.PictureType.NONE  # let x264 choose the frame types
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
