"""Cut a clip and take its first frame, as the official tools do with the ffmpeg program."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain, dropwhile, islice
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
    packets,
    pixel_aspect,
    video_stream,
)

FIRST_FRAME_QSCALE = 2
# Some containers seek too far, to the next key frame. Then the seek is retried this much earlier.
SEEK_MARGIN_SECONDS = (0, 10, 60)
# A frame that stays on the screen for longer, as in a screen recording, is repeated in a cut.
STILL_SECONDS = Fraction(1, 4)
MAX_STILL_FPS = 30


def cut_clip(source: Path, start: float, end: float) -> bytes:
    """Return what a player shows from `start` until `end` seconds, as a silent H.264 MP4."""
    length = duration(source)
    with _decoded_from_before(source, start) as (container, frames):
        if end > length + END_SLACK_SECONDS:
            raise VideoError(
                f"it lasts {length:.1f} s, and the cut ends at {end:g}. Is it the right video?"
            )
        rate = video_stream(container).guessed_rate
        # H.264 needs an even width and height.
        steps = [("crop", "trunc(iw/2)*2:trunc(ih/2)*2:0:0"), ("format", "yuv420p")]
        part = _between(frames, start, end, rate)
        return _encode(filtered(part, [], steps, pixel_aspect(container)), rate)


def first_frame(clip: Path) -> bytes:
    with opened(clip) as container:
        return _first_jpeg(container, decode(container))


def duration(video: Path) -> float:
    """The length in seconds. A header may state none, or too little if the frame rate varies."""
    with opened(video) as container:
        stream, start = video_stream(container), container.start_time or 0
        stated = container.duration or 0
        if stated:
            with suppress(av.FFmpegError):  # the packets are then read from the start
                container.seek(start + stated)
        shown = (packet for packet in packets(container, stream) if not packet.is_discard)
        times = (packet.pts * packet.time_base for packet in shown if packet.pts is not None)
        last = max(times, default=Fraction(0)) - Fraction(start, av.time_base)
        return max(stated / av.time_base, float(last + 1 / (stream.guessed_rate or MAX_STILL_FPS)))


def frame_rate(video: Path) -> float:
    with opened(video) as container:
        return float(video_stream(container).guessed_rate or 1)


def picture_at(video: Path, time: float) -> Image.Image:
    with _decoded_from_before(video, time) as (container, frames):
        part = _between(frames, time, time + 1, video_stream(container).guessed_rate)
        return Image.open(io.BytesIO(_first_jpeg(container, part)))


def _first_jpeg(container: InputContainer, frames: Iterator[av.VideoFrame]) -> bytes:
    [picture] = jpegs(islice(frames, 1), [], FIRST_FRAME_QSCALE, pixel_aspect(container))
    return picture


@contextmanager
def _decoded_from_before(
    video: Path, start: float
) -> Iterator[tuple[InputContainer, Iterator[av.VideoFrame]]]:
    """Decode from a key frame at or before `start`, or else from the start of the file."""
    for target in (start - margin for margin in SEEK_MARGIN_SECONDS if margin < start):
        with opened(video) as container:
            if frames := _seek(container, target, start):
                yield container, frames
                return
    # Not a seek to 0, because even that can pass the first key frame of an MPEG stream.
    with opened(video) as container:
        yield container, decode(container)


def _seek(
    container: InputContainer, target: float, latest: float
) -> Iterator[av.VideoFrame] | None:
    """The frames from a key frame near `target`, or None if there is none until `latest`."""
    # An .mpg file does not time every frame, and a palette comes only with the first frame.
    pixels = video_stream(container).format
    if container.format.name == "mpeg" or (pixels and pixels.has_palette):
        return None
    with suppress(av.FFmpegError):
        container.seek(round(target * av.time_base) + (container.start_time or 0))
        # Frames before a key frame lack the pictures that they refer to.
        frames = dropwhile(lambda f: not f.key_frame and f.time <= latest, decode(container))
        if (first := next(frames, None)) and first.time <= latest:
            return chain([first], frames)
    return None


def _between(
    frames: Iterator[av.VideoFrame], start: float, end: float, rate: Fraction | None
) -> Iterator[av.VideoFrame]:
    """The frames that appear from `start` until `end`, and a still that lasts into that time."""
    if (frame := next(frames, None)) is None:
        return
    assert frame.time_base
    # Round to the stream's time base, so that a cut at a frame's time includes that frame.
    now, stop = (round(Fraction(f"{time:.3f}") / frame.time_base) for time in (start, end))
    still = STILL_SECONDS / frame.time_base
    period = math.ceil(1 / min(rate or MAX_STILL_FPS, Fraction(MAX_STILL_FPS)) / frame.time_base)

    while frame and (appears := frame.pts or 0) < stop:
        following = next(frames, None)
        vanishes = (following.pts or 0) if following else appears + max(1, frame.duration)
        shown = range(max(now, appears), min(vanishes, stop))
        if len(shown) > still:
            for frame.pts in shown[::period]:
                yield frame
        elif shown and appears >= now:
            yield frame
        now, frame = max(now, shown.stop), following


def _encode(frames: Iterator[av.VideoFrame], rate: Fraction | None) -> bytes:
    first = next(frames)
    origin = first.pts or 0
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, H264)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = first.width, first.height, "yuv420p"
        codec.colorspace, codec.color_range = first.colorspace, first.color_range
        codec.color_primaries, codec.color_trc = first.color_primaries, first.color_trc
        codec.time_base = first.time_base or Fraction(1, av.time_base)
        for frame in chain([first], frames):
            frame.pts = (frame.pts or 0) - origin
            frame.pict_type = av.video.frame.PictureType.NONE  # let x264 choose the frame types
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
