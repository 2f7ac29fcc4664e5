"""All that evaluation knows of a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

from labinstruct.benchmark.task import Task
from labinstruct.caveats import (
    Caveat,
)
from labinstruct.models.settings import GenerationParams, LoadingSettings
from labinstruct.video.clip import Clip

if TYPE_CHECKING:
    import torch
    from torch import Tensor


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


Encoding: TypeAlias = "dict[str, Tensor]"
"""What the encoders make of a task's text and photo, on any device. It can be saved."""


class Flow(Protocol):
    """A model with one task's text and photo encoded. It keeps nothing of any rollout.

    Latents are fp32, [videos, *latent_mask.shape], and hold all that changes from step to step. At
    any sigma, they are (1 - sigma) * data + sigma * noise.
    """

    @property
    def sigmas(self) -> Sequence[float]:
        """The noise level before each step, falling from about 1, and then 0."""

    @property
    def latent_mask(self) -> Tensor:
        """Which latents the policy chooses. The rest are the photo's, or a soundtrack."""

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        """Noise minus data, after guidance."""

    def decode(self, latents: Tensor) -> Sequence[Clip | GenerationFailed]:
        """Each video, or why a safety checker withheld it."""


class Family(Protocol):
    @classmethod
    def load(cls, name: str, dtype: torch.dtype, loading: LoadingSettings) -> Self:
        """Onto the CPU, every part at `loading.revision`."""

    @property
    def pipeline(self) -> Any: ...

    @property
    def transformers(self) -> dict[str, Any]:
        """Those that take an adapter, by their name in the pipeline."""

    @property
    def lora_targets(self) -> str:
        """A pattern that must match a module's whole name."""

    @property
    def block_classes(self) -> tuple[str, ...]:
        """The class names of the transformers' repeated blocks, which are the units to shard."""

    def generate(self, task: Task, params: GenerationParams, seed: int) -> Clip:
        """Call the stock pipeline, as a user of the adapter would."""

    def encode(self, task: Task, params: GenerationParams) -> Encoding: ...

    def flow(self, task: Task, params: GenerationParams, encoding: Encoding) -> Flow:
        """Runs no encoder. Like `generate`, it raises GenerationFailed for a refused task."""
