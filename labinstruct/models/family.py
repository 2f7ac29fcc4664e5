"""What training needs of a family of models. The sampler and the trainer know nothing else."""

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeAlias

import torch
from torch import Tensor

from labinstruct.benchmark.task import Task
from labinstruct.models.generation import GenerationParams
from labinstruct.models.generator import GenerationFailed
from labinstruct.models.loading import LoadingSettings
from labinstruct.video.clip import Clip

Encoding: TypeAlias = dict[str, Tensor]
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
