"""Decode and filter frames with PyAV, in the same way as the ffmpeg program."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import av
import av.filter
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorTrc

MAX_PIXELS = 8192 * 4320
# A video counts as truncated if it is shorter than its header says by more than this.
END_SLACK_SECONDS = 0.5
# Resizing often leaves pixels that are almost square, such as 1280:1281. They count as square.
PIXEL_ASPECT_SLACK = 0.01
SQUARE = Fraction(1)
HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
WIDE_GAMUTS = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
TO_BT709 = "out_primaries=bt709:out_transfer=bt709:out_color_matrix=bt709"

Filter: TypeAlias = tuple[str, str | None]


class VideoError(Exception):
    """The video is missing or cannot be decoded."""


@contextmanager
def opened(video: Path | bytes) -> Iterator[InputContainer]:
    """Open a video. A decoding error inside the block becomes a VideoError that names the file."""
    if isinstance(video, Path) and not video.is_file():
        raise VideoError(f"{video}: no such file")
    file = str(video.absolute()) if isinstance(video, Path) else io.BytesIO(video)
    # Bytes may come from the network, and a playlist among them would name files to read.
    options = {} if isinstance(video, Path) else {"format_whitelist": "mov,matroska"}
    try:
        with av.open(file, "r", container_options=options, metadata_errors="replace") as container:
            video_stream(container).codec_context.thread_count = 1  # videos run in parallel
            yield container
    except (av.FFmpegError, VideoError) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        name = video if isinstance(video, Path) else "the video"
        raise VideoError(f"{name} cannot be read: {reason}") from None


def video_stream(container: InputContainer) -> av.VideoStream:
    """The track that a player shows. The first one may be a cover picture."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream):
        raise VideoError("it has no video stream")
    return stream


def pixel_aspect(container: InputContainer) -> Fraction:
    """The width of a pixel on the screen, as a multiple of its height."""
    return video_stream(container).sample_aspect_ratio or SQUARE


def decode(container: InputContainer) -> Iterator[av.VideoFrame]:
    """The frames, timed from the start of the file as the ffmpeg program times them."""
    stream = video_stream(container)
    if stream.time_base is None or stream.width * stream.height > MAX_PIXELS:
        raise VideoError("it is larger than the limit of 8192 x 4320, or has no timing")
    start = round(Fraction(container.start_time or 0, av.time_base) / stream.time_base)
    period = math.ceil(1 / (stream.guessed_rate or 1) / stream.time_base)
    end = None
    for frame in _decode_whole(container, stream):
        time = frame.best_effort_timestamp
        # AVI stores only when a frame is decoded, and the decoder holds some frames back.
        if container.format.name == "avi":
            delay = stream.codec_context.reorder_depth * period
            time = None if frame.dts is None else frame.dts - delay
        if (time := end if time is None else time) is None:
            raise VideoError("its frames have no timestamps; save it as mp4, mov, mkv or webm")
        if end is not None and (end - period - time) * stream.time_base > END_SLACK_SECONDS:
            raise VideoError("its time jumps back, as in joined files; use the parts separately")
        # Durations are stored in decoding order, so a reordered frame may have another's.
        if stream.codec_context.has_b_frames:
            frame.duration = min(frame.duration, period)
        frame.pts, end = time - start, time + frame.duration
        yield frame


def packets(
    container: InputContainer, stream: av.VideoStream, of_all_tracks: bool = False
) -> "Iterator[av.Packet[Any]]":
    """Stop at the stream's empty last packet. After it, PyAV fails on tracks that began late."""
    for packet in container.demux() if of_all_tracks else container.demux(stream):
        yield packet
        if packet.stream.index == stream.index and not packet.size and packet.dts is None:
            return


def _decode_whole(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Decoders report no error for a partly copied file, so only a part of it would be judged."""
    seconds = 0.0
    # Without a length of the track, the file's is used, which is that of its longest track.
    for packet in packets(container, stream, of_all_tracks=not stream.duration):
        if (time := packet.dts if packet.pts is None else packet.pts) is not None:
            seconds = max(seconds, float((time + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            yield from stream.decode(packet)
    declared = (container.duration or 0) / av.time_base
    if stream.duration and stream.time_base:
        declared = float(stream.duration * stream.time_base)
    if seconds < declared - END_SLACK_SECONDS:
        raise VideoError(f"it is cut off at {seconds:.1f} of {declared:.1f} seconds")


def filtered(
    frames: Iterator[av.VideoFrame],
    picking: Sequence[Filter],
    converting: Sequence[Filter],
    aspect: Fraction = SQUARE,
) -> Iterator[av.VideoFrame]:
    """Apply the `picking` filters, make the frames look as in a player, and apply `converting`.

    `aspect` is the shape of the frames' pixels.
    """
    if (first := next(frames, None)) is None:
        raise VideoError("it has no frames")
    deinterlacing = [("bwdif", "mode=send_frame")] if first.interlaced_frame else []
    as_shown = [*_square_pixels(first, aspect), *_standard_colours(first), *_upright(first)]
    filters = [*deinterlacing, *picking, *as_shown, *converting]
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:"
        f"time_base={first.time_base}:colorspace={first.colorspace}:range={first.color_range}",
    )
    graph.link_nodes(source, *(graph.add(*step) for step in filters), graph.add("buffersink"))
    graph.configure()
    # A recording of a stream or a screen can change its size, and a filter graph cannot.
    shape = (first.width, first.height, first.format.name)
    alike = (frame.reformat(*shape, threads=1) for frame in frames)
    for frame in chain([first], alike, [None]):
        graph.vpush(frame)
        while True:
            try:
                yield graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                break


def jpegs(
    frames: Iterator[av.VideoFrame],
    picking: Sequence[Filter],
    qscale: int,
    aspect: Fraction = SQUARE,
) -> Iterator[bytes]:
    """Encode frames as full-size JPEG pictures. `qscale` is ffmpeg's `-q:v`."""
    encoder = av.CodecContext.create("mjpeg", "w")
    encoder.qmin = encoder.qmax = qscale
    encoder.thread_count = 1
    encoder.pix_fmt = "yuvj420p"
    # Without the flag, each picture would carry the library's version.
    encoder.options = {"flags": "+bitexact"}
    colours = [("scale", "out_color_matrix=bt601:out_range=full"), ("format", "yuvj420p")]
    for frame in filtered(frames, picking, colours, aspect):
        if not encoder.is_open:
            encoder.width, encoder.height = frame.width, frame.height
            encoder.time_base = frame.time_base or Fraction(1)
        yield from map(bytes, encoder.encode(frame))


def _square_pixels(frame: av.VideoFrame, aspect: Fraction) -> list[Filter]:
    if abs(aspect - 1) <= PIXEL_ASPECT_SLACK:
        return []
    width = 2 * math.ceil(round(frame.width * aspect) / 2)
    if width * frame.height > MAX_PIXELS:
        raise VideoError("it is shown larger than the limit of 8192 x 4320")
    return [("scale", f"{width}:{frame.height}"), ("setsar", "1")]


def _standard_colours(frame: av.VideoFrame) -> list[Filter]:
    """Judges and video models read no colour tags, so HDR and wide gamuts would look pale."""
    if frame.color_trc in HDR_TRANSFERS or frame.color_primaries in WIDE_GAMUTS:
        return [("scale", TO_BT709)]
    return []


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
