"""All that evaluation knows of a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from labinstruct.benchmark.task import Task
from labinstruct.caveats import (
    Caveat,
)
from labinstruct.models.generation import GenerationParams


class GenerationFailed(Exception):
    """The model gave no video for this task. Other tasks go on, and this one has no score."""


@dataclass(frozen=True)
class ResumeInfo:
    """What a run, or a folder of videos, was begun with."""

    model: str
    revision: str | None
    edition: int
    """Of the model's default settings."""


@dataclass(frozen=True)
class VideoRequest:
    """A video that is wanted."""

    task: Task
    seed: int
    folder: Path
    """The task's own, where a generator may keep what it needs to resume."""


VideoResult: TypeAlias = tuple[VideoRequest, bytes | GenerationFailed]
"""An MP4 file's content, or why there is none."""


class Generator(Protocol):
    def provenance(self, task: Task) -> dict[str, Any]:
        """All that decides this task's video, but the seed. Loads no weights."""

    def params(self, task: Task) -> GenerationParams:
        """The size, length and rate to expect of this task's video."""

    def caveats(self, tasks: Sequence[Task]) -> list[Caveat]:
        """What to know before setting this model's scores beside the paper's."""

    def warnings(self, tasks: Sequence[Task]) -> list[str]:
        """What may spoil the videos."""

    def generate_all(self, orders: Sequence[VideoRequest]) -> Iterator[VideoResult]:
        """Settle each order once, in any sequence."""


def differences(found: dict[str, Any], wanted: dict[str, Any]) -> str:
    """How one provenance departs from another, in words. Empty if it doesn't."""
    changed = (key for key in wanted if found.get(key) != wanted[key])
    return "; ".join(f"{key} {found.get(key)!r}, not {wanted[key]!r}" for key in changed)
