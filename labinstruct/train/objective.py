"""What the trainer needs of a training algorithm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from labinstruct.models.family import Flow


@dataclass(frozen=True)
class Loss:
    """Part of a batch's loss. Each tensor has one entry per video."""

    values: Tensor
    metrics: dict[str, Tensor]


class Objective(Protocol):
    def sample(self, flow: Flow, start_seed: int, seeds: Sequence[int]) -> tuple[Tensor, Any]:
        """A video's latents for each seed, and a record of what `losses` will need."""

    def losses(self, flow: Flow, record: Any, advantages: Tensor, fresh: bool) -> Iterator[Loss]:
        """The batch's loss in parts, so that only one part's activations are held at a time.

        `fresh` says that the weights are still those that made the batch.
        """
