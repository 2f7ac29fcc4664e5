"""Read the requests of UniRL and Flow-Factory, and answer each in its own format."""

import base64
import io
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from pydantic import Field

from labinstruct.data.task import Level, Task
from labinstruct.errors import InputError, RunStopped
from labinstruct.other_trainers.rewarder import Rewarder, Rollout
from labinstruct.reward.scoring import METRICS
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import Record, validate
from labinstruct.video.clip import Clip
from labinstruct.video.decoding import MAX_PIXELS, VideoError, opened, packets, video_stream
from labinstruct.video.pictures import DECODING_ERRORS

logger = logging.getLogger(__name__)

NAME = "labinstruct"
HEALTH = {"status": "ok", "rewards": {NAME: ["reward", *METRICS]}}
MAX_VIDEOS = 4096
MAX_FRAMES = 1024
MAX_VIDEO_PIXELS = 600_000_000  # 12 seconds of 1080p at 24 frames a second
MAX_LENGTH_RATIO = 1.5
MAX_DECODERS = 8

T = TypeVar("T")
Decode = Callable[[], Rollout]
"""The costly part of reading a video. It is left until the quick checks have passed."""


class Turn(Record):
    text: str = ""
    image_b64: str | None = None
    video_b64: str | None = None


class UnirlVideo(Record):
    history: list[Turn] = Field(min_length=1)
    required_rewards: list[str]
    metadata: dict[str, Any] | None = None


class UnirlRequest(Record):
    requests: list[UnirlVideo] = Field(max_length=MAX_VIDEOS)


class FlowFactoryRequest(Record):
    prompt: list[str] = Field(max_length=MAX_VIDEOS)
    video: list[list[str]]
    condition_images: list[list[str]] | None = None


@dataclass
class Formats:
    rewarder: Rewarder
    fps: float | None
    """The frame rate of bare frames."""
    seconds: Mapping[Level, float]
    """The length of the recipe's videos."""
    decoders: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(min(MAX_DECODERS, os.cpu_count() or 1))
    )

    def unirl(self, document: Any) -> dict[str, Any]:
        requests = validate(UnirlRequest, document, "The request").requests
        results = self._score([_tried(self._read_file, each) for each in requests])
        errors = [
            dict.fromkeys(request.required_rewards, result) if isinstance(result, str) else {}
            for request, result in zip(requests, results, strict=True)
        ]
        scores = [{} if isinstance(result, str) else {NAME: result} for result in results]
        return {"results": scores, "errors": errors}

    def flow_factory(self, document: Any) -> dict[str, Any]:
        request = validate(FlowFactoryRequest, document, "The request")
        photos = request.condition_images or [[]] * len(request.prompt)
        if not len(request.prompt) == len(request.video) == len(photos):
            raise InputError("prompt, video and condition_images need one entry for each video.")
        videos = list(
            map(partial(_tried, self._read_frames), request.prompt, request.video, photos)
        )
        # This format has no place for one video's failure, so the others would be paid for in vain.
        results = self._score([each for each in videos if isinstance(each, Failure)] or videos)
        if failures := [result for result in results if isinstance(result, str)]:
            return {"error": f"{len(failures)} of {len(videos)} videos failed: {failures[0]}"}
        return {"rewards": [result["reward"] for result in results if isinstance(result, dict)]}

    def _score(self, videos: Sequence[Decode | Failure]) -> list[dict[str, float] | str]:
        """Return each video's metrics, or the reason why it has no reward."""

        def decode(video: Decode | Failure) -> Rollout | Failure:
            return video if isinstance(video, Failure) else _tried(video)

        results: list[dict[str, float] | str] = []
        try:
            judged = self.rewarder(self.decoders.map(decode, videos))
        except (InputError, RunStopped) as error:  # such as a wrong key, or a spending cap
            results += [str(error)] * len(videos)
        else:
            columns = {"reward": judged.rewards, **judged.scores}
            for n in range(len(videos)):
                known = {name: each[n] for name, each in columns.items() if not math.isnan(each[n])}
                results.append(known if "reward" in known else judged.failures[n])
        for reason in dict.fromkeys(result for result in results if isinstance(result, str)):
            logger.warning(f"A video has no reward: {reason}")  # a client may drop this text
        return results

    def _read_file(self, request: UnirlVideo) -> Decode:
        first, last = request.history[0], request.history[-1]
        if set(request.required_rewards) != {NAME}:
            raise InputError(f"The only reward here is {NAME}. Set required_rewards to that.")
        if not last.video_b64:
            raise InputError("video_b64 is missing, and no path is read. Set input_kind to video.")
        name = (request.metadata or {}).get("task_id") or last.text
        task, file = self._task(name, first.image_b64), base64.b64decode(last.video_b64)
        with opened(file) as container:
            stream = video_stream(container)
            count = sum(bool(p.size) for p in islice(packets(container, stream), MAX_FRAMES + 1))
            size, fps = (stream.width, stream.height), float(stream.average_rate or 0)
        cause = "UniRL encodes at 8 fps, unless its video_fps is set to your model's frame rate"
        self._check(task, count, size, fps, cause)
        return partial(Rollout, task, file)

    def _read_frames(self, prompt: str, frames: list[str], photos: list[str]) -> Decode:
        if not (fps := self.fps):
            raise InputError("Bare frames have no frame rate. Start the server with --fps.")
        if not frames:
            raise InputError("It has no frames.")
        task, size = self._task(prompt, photos[0] if photos else None), _picture(frames[0]).size
        self._check(task, len(frames), size, fps, "Check --fps and the trainer's num_frames")

        def decode() -> Rollout:
            pixels = np.empty((len(frames), size[1], size[0], 3), np.uint8)
            for n, picture in enumerate(map(_picture, frames)):
                if picture.size != size:
                    raise InputError("Its frames differ in size.")
                pixels[n] = np.asarray(picture.convert("RGB"))
            return Rollout(task, Clip(pixels, fps).to_mp4(), size)

        return decode

    def _task(self, name: object, photo: str | None) -> Task:
        read = (lambda: _picture(photo).convert("RGB")) if photo else None
        return self.rewarder.tasks.find(name, read)

    def _check(self, task: Task, count: int, size: tuple[int, int], fps: float, cause: str) -> None:
        if count > MAX_FRAMES or count * math.prod(size) > MAX_VIDEO_PIXELS:
            raise InputError(
                f"It is over the limit of {MAX_FRAMES:,} frames, or of {MAX_VIDEO_PIXELS:,} pixels."
            )
        if not fps:
            raise InputError("It states no frame rate.")
        expected = self.seconds.get(task.level, seconds := count / fps)
        if not expected / MAX_LENGTH_RATIO <= seconds <= expected * MAX_LENGTH_RATIO:
            raise InputError(
                f"Its {count} frames at {fps:g} fps last {seconds:.1f} s, but the recipe's "
                f"{task.level} videos last {expected:.1f} s. {cause}."
            )


def _tried(read: Callable[..., T], *arguments: Any) -> T | Failure:
    try:
        return read(*arguments)
    except (InputError, VideoError) as error:
        return Failure.of(error)
    except (*DECODING_ERRORS, Image.DecompressionBombError) as error:
        return Failure.of(f"It cannot be decoded: {error}")


def _picture(text: str) -> Image.Image:
    """Only its header is decoded here."""
    picture = Image.open(io.BytesIO(base64.b64decode(text)), formats=("PNG", "JPEG", "WEBP"))
    if math.prod(picture.size) > MAX_PIXELS:
        raise InputError("A picture is over the limit of 8192 x 4320.")
    return picture
