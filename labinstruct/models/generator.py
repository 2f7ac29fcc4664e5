"""All that evaluation knows of a model."""

from typing import Any, Protocol

from labinstruct.benchmark.task import Task
from labinstruct.video.clip import Clip


class GenerationFailed(Exception):
    """The model gave no video for this task. Other tasks go on, and this one has no score."""


class Generator(Protocol):
    def provenance(self, task: Task) -> dict[str, Any]:
        """All that decides this task's video, but the seed. Loads no weights."""

    def generate(self, task: Task, seed: int) -> Clip: ...
