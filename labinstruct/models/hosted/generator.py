"""A hosted model as a generator. It turns each task into a submission to the vendor."""

import base64
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import httpx2
from PIL import Image, ImageOps

from labinstruct.caveats import Caveat, label, overruled
from labinstruct.data.folder import short_list
from labinstruct.data.task import Level, Task
from labinstruct.errors import InputError
from labinstruct.files import digest
from labinstruct.liveness import waiting
from labinstruct.models.base import VideoRequest, VideoResult
from labinstruct.models.hosted.client import VendorClient
from labinstruct.models.hosted.job_file import JobFile
from labinstruct.models.hosted.jobs import JobQueue
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.hosted.vendors import VENDORS, Submission, Vendor
from labinstruct.models.settings import GenerationParams, GenerationSettings
from labinstruct.models.sizes import photo_size
from labinstruct.video.pictures import jpeg_of

PAPER_SECONDS = {Level.L1: 4, Level.L2: 12}
SEED_LIMIT = 2**31
# These are within both vendors' limits on the first frame.
MIN_SHORT_SIDE, MAX_SHORT_SIDE, MAX_ASPECT = 320, 1440, 2.4


@dataclass(frozen=True)
class HostedGenerator:
    name: str
    vendor: Vendor
    base_url: str
    model_id: str
    seconds: dict[Level, int]
    hosting: Hosting
    cuts_inputs: bool = False
    """Whether the folder was begun with its panoramas cropped."""

    @classmethod
    def open(
        cls, name: str, settings: GenerationSettings, hosting: Hosting, cuts_inputs: bool = False
    ) -> Self:
        vendor = VENDORS[name]
        for key, value in settings.of_videos().items():
            if key != "frames" and (key, value) != ("fps", vendor.fps):
                raise InputError(
                    f"--{key.replace('_', '-')} is {value!r}, but {name} does not let you choose "
                    "it. Leave it out; --frames and --hosted.resolution set length and size."
                )
        frames = dict(settings.frames)
        seconds = {
            level: _whole_seconds(name, frames[level] or usual * vendor.fps)
            for level, usual in PAPER_SECONDS.items()
        }
        if not (base_url := hosting.base_url or vendor.base_url):
            raise InputError(
                f"{name} needs --hosted.base-url, since each account has its own. "
                "The vendor's console shows it."
            )
        model_id = hosting.model_id or vendor.model_id
        return cls(name, vendor, base_url, model_id, seconds, hosting, cuts_inputs)

    def provenance(self, task: Task) -> dict[str, Any]:
        return self._job(task) | {"server": self.base_url, "cuts_inputs": self.cuts_inputs or None}

    def _job(self, task: Task) -> dict[str, Any]:
        return {
            "model": self.name,
            "model_id": self.model_id,
            "instruction": task.instruction,
            "first_frame": digest(task.first_frame.read_bytes()),
            "resolution": self.hosting.resolution,
            "seconds": self.seconds[task.level],
        }

    def params(self, task: Task) -> GenerationParams:
        """The size is approximate, and steps and guidance are placeholders: the vendor decides."""
        area = int(self.hosting.resolution.removesuffix("p")) ** 2 * 16 / 9
        size = _photo(task).size
        width, height = (round(side * math.sqrt(area / math.prod(size))) for side in size)
        fps = self.vendor.fps
        frames = self.seconds[task.level] * fps
        return GenerationParams(
            height=height, width=width, frames=frames, fps=fps, steps=1, guidance=1
        )

    def caveats(self, tasks: Sequence[Task]) -> list[Caveat]:
        seconds = " and ".join(map(str, dict.fromkeys(self.seconds.values())))
        labels = {
            self.model_id: self.model_id != self.vendor.model_id,
            self.hosting.resolution: self.hosting.resolution != Hosting().resolution,
            f"{seconds} s": self.seconds != PAPER_SECONDS,
        }
        caveats = [label(text) for text, applies in labels.items() if applies]
        if self.cuts_inputs and _panoramas(tasks):
            caveats.append(overruled("Photos were cropped to the video's size."))
        return caveats

    def require_whole(self, tasks: Sequence[Task]) -> None:
        if not self.cuts_inputs and (ids := _panoramas(tasks)):
            raise InputError(
                f"{self.name} takes photos with an aspect ratio of up to {MAX_ASPECT}, and those "
                f"of {short_list(ids)} have more. Crop or pad them yourself."
            )

    def require_room(self) -> None:
        pass

    def refusal(self, task: Task) -> None:
        """A service refuses a task only when it gets the job."""

    def generate_all(self, requests: Iterable[VideoRequest]) -> Iterator[VideoResult]:
        with httpx2.Client(timeout=self.hosting.timeout) as http, waiting():
            client = VendorClient(self.vendor, self.base_url, http)
            queue = JobQueue(client, self.hosting, self._submission)
            yield from queue.run([(request, self._job_file(request)) for request in requests])

    def _job_file(self, request: VideoRequest) -> JobFile:
        sent = {"base_url": self.base_url, "seed": request.seed % SEED_LIMIT}
        return JobFile(request.folder / "job.json", self._job(request.task) | sent)

    def _submission(self, request: VideoRequest) -> Submission:
        jpeg = jpeg_of(_photo(request.task))
        return Submission(
            model_id=self.model_id,
            instruction=request.task.instruction,
            photo_url=f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}",
            resolution=self.hosting.resolution,
            seconds=self.seconds[request.task.level],
            seed=request.seed % SEED_LIMIT,
        )


def _whole_seconds(name: str, frames: int) -> int:
    fps, legal = VENDORS[name].fps, VENDORS[name].seconds
    nearest = min(legal, key=lambda seconds: abs(seconds * fps - frames))
    if nearest * fps != frames:
        raise InputError(
            f"--frames is {frames}. {name} makes whole seconds from {legal[0]} to {legal[-1]}, "
            f"at {fps} frames each: use {nearest * fps}."
        )
    return nearest


def _panoramas(tasks: Sequence[Task]) -> list[str]:
    sizes = {task.id: photo_size(task.first_frame) for task in tasks}
    return [id_ for id_, size in sizes.items() if max(size) > MAX_ASPECT * min(size)]


def _photo(task: Task) -> Image.Image:
    """Resize the first frame, but only if a vendor would refuse it otherwise."""
    photo = task.photo()
    short = min(photo.size)
    scale = min(max(short, MIN_SHORT_SIDE), MAX_SHORT_SIDE) / short
    width, height = (round(min(side, short * MAX_ASPECT) * scale) for side in photo.size)
    return ImageOps.fit(photo, (width, height), Image.Resampling.LANCZOS)
