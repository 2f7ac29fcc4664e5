"""Measure the videos of an evaluation, and keep the results in its folder."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path

import numpy as np

from labinstruct import fingerprints
from labinstruct.analysis.quality.measures import Encoder, Quality, measure
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import find_video, sample_folder
from labinstruct.extras import require_extra
from labinstruct.files import digest, read_json, write_json
from labinstruct.models.hub import file_of
from labinstruct.progress import track
from labinstruct.schema import read_record
from labinstruct.video.decoding import VideoError

FORMAT = 1
CACHE = ".quality"
DEFAULT_ENCODER = "facebook/dinov2-small"
MODEL_TYPES = ("dinov2", "dinov2_with_registers")


class QualityMeter:
    def __init__(self, encoder: str = DEFAULT_ENCODER) -> None:
        """Find the encoder's files. It is loaded only when a video is not in the cache."""
        self.encoder = encoder
        name = str(Path(encoder).resolve()) if Path(encoder).is_dir() else encoder
        config = file_of(name, "config.json", None)
        is_dinov2 = config and read_json(config).get("model_type") in MODEL_TYPES
        if not is_dinov2 or not (weights := file_of(name, "model.safetensors", None)):
            raise InputError(
                f"--quality-encoder is {encoder}, which is no DINOv2 model with a "
                f"model.safetensors. Give a folder or a Hub id, such as {DEFAULT_ENCODER}."
            )
        self._folder, self._fingerprint = weights.parent, fingerprints.of_file(weights)

    def by_task(self, result: EvalResult) -> dict[str, list[float]]:
        """Measure the videos that the scores cover. A task gets the means over its samples."""
        if not result.videos:
            raise InputError(
                f"--quality measures videos, and {result.name} has only verdicts. "
                "Name an evaluation or a run."
            )
        measured = defaultdict(list)
        for sample in track([s for s in result.samples if s.answers], "Measuring quality"):
            video = find_video(sample_folder(result.videos, sample.number), sample.task)
            quality = self._cached(video, result.videos.parent / CACHE)
            measured[sample.task.id].append(list(quality.model_dump().values()))
        return {task: np.mean(rows, axis=0).tolist() for task, rows in measured.items()}

    def _cached(self, video: Path, cache: Path) -> Quality:
        if not video.is_file():
            raise InputError(f"{video} is missing. Restore it, or leave out --quality.")
        file = cache / f"{digest(self._fingerprint, fingerprints.of_file(video))}.json"
        if file.exists():
            return read_record(Quality, file, FORMAT)
        try:
            quality = measure(video, self._encode)
        except VideoError as error:
            raise InputError(f"{error}. Leave out --quality.") from None
        write_json(file, {"format": FORMAT, "encoder": self.encoder, **quality.model_dump()})
        return quality

    @cached_property
    def _encode(self) -> Encoder:
        require_extra("local-judge", "--quality")
        from labinstruct.analysis.quality.dinov2 import Dinov2

        return Dinov2(self._folder)
