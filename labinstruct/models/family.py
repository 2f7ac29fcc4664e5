"""What training needs of a family of models. The sampler and the trainer know nothing else."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from labinstruct.benchmark.task import Task
from labinstruct.models.generation import Shot
from labinstruct.video.clip import Clip


class Flow(Protocol):
    """A model with one task's text and photo encoded. Latents are fp32, [videos, *free.shape]."""

    @property
    def sigmas(self) -> Sequence[float]:
        """The noise level before each step, falling from about 1, and then 0."""

    @property
    def free(self) -> Tensor:
        """Which latents of a video the model generates; the rest come from the photo."""

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        """Noise minus data, after guidance."""

    def decode(self, latents: Tensor) -> list[Clip]: ...


class Family(Protocol):
    @property
    def transformers(self) -> dict[str, Any]:
        """Those that take an adapter, by their name in the pipeline."""

    @property
    def lora_targets(self) -> str:
        """A pattern that must match a module's whole name."""

    def generate(self, task: Task, shot: Shot, seed: int) -> Clip:
        """Call the stock pipeline, as a user of the adapter would."""

    def flow(self, task: Task, shot: Shot) -> Flow: ...

    def save_adapter(self, folder: Path) -> None: ...

    def load_adapter(self, folder: Path) -> None:
        """Load with the stock loader, for generating."""
