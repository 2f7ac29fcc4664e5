"""Propose cuts for long recordings: PySceneDetect finds the shots, and the model the steps."""

import io
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from labinstruct.files import read_json, sampled_digest, write_json
from labinstruct.schema import Record, validate
from labinstruct.tools.author import prompts
from labinstruct.tools.author.documents import MAX_STEP_SECONDS, MIN_STEP_SECONDS, raise_if_any
from labinstruct.tools.author.model_requests import REPLY
from labinstruct.tools.author.writer import Writer
from labinstruct.video.cutting import duration, frame_rate
from labinstruct.video.decoding import decode, jpegs, opened, pixel_aspect
from labinstruct.video.pictures import jpeg_of
from labinstruct.video.sampling import JPEG_QSCALE, Frames, shrunk

MAX_RECORDING_SECONDS = 4 * 3600
WINDOW_SECONDS = 40  # some endpoints take at most 50 images in a request


class Step(Record):
    first: int
    last: int
    work: str


class Steps(Record):
    steps: list[Step]


def find_shots(video: Path, cache: Path) -> list[tuple[float, float]]:
    """The start and end of each stretch without an edit."""
    if not (cached := cache / "shots-v1" / sampled_digest(video)).exists():
        write_json(cached, [0, *_edits(video), duration(video)])
    return list(pairwise(read_json(cached)))


def _edits(video: Path) -> Iterator[float]:
    """The detector gets frames from our decoder, so that its times are those that are cut at."""
    from scenedetect import AdaptiveDetector, FrameTimecode

    detector, rate = AdaptiveDetector(), frame_rate(video)  # it allows for a camera that moves
    times = []
    with opened(video) as container:
        for number, frame in enumerate(decode(container)):
            times.append(frame.time)
            pixels = frame.to_ndarray(width=256, height=144, format="bgr24")
            for edit in detector.process_frame(FrameTimecode(number, rate), pixels):
                yield times[edit.frame_num]


def frame_each_second(video: Path) -> list[bytes]:
    with opened(video) as container:
        picking = [("fps", "fps=1:start_time=0:round=up")]
        frames = jpegs(decode(container), picking, JPEG_QSCALE, pixel_aspect(container))
        return [shrunk(Frames((jpeg,), 1)).jpegs[0] for jpeg in frames]


def windows_of(shots: Sequence[tuple[float, float]], frames: int) -> Iterator[range]:
    """Divide the whole seconds of each shot into equal parts that fit into one request."""
    for start, end in shots:
        first, stop = math.ceil(start), min(math.ceil(end), frames)
        if stop - first > MIN_STEP_SECONDS:
            parts = math.ceil((stop - first) / WINDOW_SECONDS)
            edges = (first + (stop - first) * part // parts for part in range(parts + 1))
            yield from (range(*pair) for pair in pairwise(edges))


def request_steps(writer: Writer, frames: Sequence[bytes], window: range) -> list[Step]:
    """The steps in a window. Their `first` and `last` are seconds of the whole recording."""

    def accept(reply: dict[str, Any]) -> list[Step]:
        steps = validate(Steps, reply, REPLY).steps
        raise_if_any(list(_violations(steps, len(window))))
        return [
            Step(first=window[s.first - 1], last=window[s.last - 1], work=s.work) for s in steps
        ]

    images = [_numbered(frames[second], number) for number, second in enumerate(window, 1)]
    prompt = prompts.STEPS.format(count=len(window), most=MAX_STEP_SECONDS)
    return writer.write(prompt, images, accept)


def _violations(steps: Sequence[Step], images: int) -> Iterator[str]:
    for step in steps:
        if step.first < 1 or step.last > images:
            yield f"The images are numbered 1 to {images}."
        if not MIN_STEP_SECONDS <= step.last - step.first <= MAX_STEP_SECONDS:
            yield (
                f"The part from image {step.first} to {step.last} must last {MIN_STEP_SECONDS} to "
                f"{MAX_STEP_SECONDS} seconds."
            )
    if any(later.first < earlier.last for earlier, later in pairwise(steps)):
        yield "The parts overlap, or are not in order."


def _numbered(jpeg: bytes, number: int) -> bytes:
    """Models lose count in a long row of images."""
    picture = Image.open(io.BytesIO(jpeg)).convert("RGB")
    size = max(10, picture.height // 12)
    ImageDraw.Draw(picture).text(
        (4, 2), str(number), "white", font_size=size, stroke_width=2, stroke_fill="black"
    )
    return jpeg_of(picture)
