"""What the trainer needs of a training algorithm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from labinstruct.models.base import Flow


@dataclass(frozen=True)
class Loss:
    """Part of a group's loss. Each tensor has one entry for each of `members`."""

    members: range
    values: Tensor
    metrics: dict[str, Tensor]


class Objective(Protocol):
    @property
    def state(self) -> dict[str, Tensor]:
        """What it keeps from step to step. It is saved, and restored in place."""

    def sample(
        self, flow: Flow, start_seed: int, seeds: Sequence[int], record: list[Any]
    ) -> Iterator[Tensor]:
        """A video's latents for each seed, a batch at a time. Fills `record` for `losses`."""

    def losses(
        self, flow: Flow, record: list[Any], advantages: Tensor, fresh: bool
    ) -> Iterator[Loss]:
        """The group's loss in parts, so that only one part's activations are held at a time.

        `fresh` says that the weights are still those that made the group.
        """

    def finish_step(self) -> None:
        """Called after a step's last update."""
