"""What the trainer needs of an objective, and the check that every objective makes.

In shapes, G is the size of a group, B the number of videos in a batch, and `*latent` the shape of
one video's latents.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor

from labinstruct.errors import RunStopped
from labinstruct.models.base import Flow
from labinstruct.schema import Settings

if TYPE_CHECKING:
    from labinstruct.models.lora import Lora
    from labinstruct.train.config import RolloutSettings

MAX_ADVANTAGE = 5.0
# The error of one pass, as a share of the velocity. Rounding in bfloat16 alone gives about 0.003.
VELOCITY_TOLERANCE = {torch.bfloat16: 0.01, torch.float32: 0.001}


@dataclass(frozen=True)
class Trajectory:
    """One batch of a group's videos, as sampled. An objective adds what its loss needs."""

    members: range
    """The videos' positions in their group."""
    latents: Tensor
    """The denoised latents, [B, *latent]."""


@dataclass(frozen=True)
class Loss:
    """One part of a group's loss. Each tensor has one entry for each of `members`."""

    members: range
    values: Tensor
    metrics: dict[str, Tensor]


T = TypeVar("T", bound=Trajectory)


class Objective(Protocol[T]):
    title: ClassVar[str]
    """Its name on the model card."""
    settings_class: ClassVar[type[Settings]]
    """The keys of its table in a recipe."""
    state: dict[str, Tensor]
    """What it keeps from step to step. A checkpoint saves it, and restores it in place."""

    def __init__(
        self, settings: Any, rollout: "RolloutSettings", lora: "Lora", velocity_tolerance: float
    ) -> None: ...

    def sample(self, flow: Flow, group_seed: int, seeds: Sequence[int]) -> Iterator[T]:
        """Sample one video for each seed. Each batch is judged while the next is sampled."""

    def losses(
        self, flow: Flow, trajectories: Sequence[T], advantages: Tensor, on_policy: bool
    ) -> Iterator[Loss]:
        """Yield the group's loss in parts, so that only one part's activations are held.

        `advantages` is [G]. `on_policy` says that the weights are still those that sampled.
        """

    def finish_step(self) -> None:
        """This is called after a step's last update."""


def default_velocity_tolerance(dtype: torch.dtype, guidance: float) -> float:
    """Guidance weights two passes, and so also their independent rounding errors."""
    return VELOCITY_TOLERANCE[dtype] * max(1, math.hypot(guidance, guidance - 1))


@torch.no_grad()
def velocity_error(replayed: Tensor, sampled: Tensor, mask: Tensor, tolerance: float) -> Tensor:
    """Return each video's relative error, [B], or stop the run if one is over the tolerance.

    An update that does not see the model that made the rollouts has a wrong gradient.
    """
    size = sampled[:, mask].norm(dim=1).clamp(min=1e-12)
    error: Tensor = (replayed - sampled)[:, mask].norm(dim=1) / size
    if not (worst := error.max().item()) <= tolerance:
        raise RunStopped(
            f"Before any update, the model's velocity differs from that of its own rollouts by "
            f"{worst:.2g} of its size, past train.velocity_tolerance ({tolerance:.2g}). The "
            "gradient would be wrong. Look for dropout or kernels that are not deterministic, or "
            "try model.dtype = 'float32'."
        )
    return error
