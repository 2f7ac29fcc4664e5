"""What the trainer needs of an objective, and the check that every objective makes.

In shapes, G is the size of a group, B the number of videos in a batch, and `*latent` the shape of
one video's latents.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from labinstruct.errors import RunStopped
from labinstruct.models.base import Flow
from labinstruct.schema import Settings as Settings  # public through this package
from labinstruct.train.config import RolloutSettings as RolloutSettings

if TYPE_CHECKING:
    from labinstruct.models.lora import Lora

MAX_ADVANTAGE = 5.0
# The error of one pass, as a share of the velocity. Rounding in bfloat16 alone gives about 0.003.
VELOCITY_TOLERANCE = {torch.bfloat16: 0.01, torch.float32: 0.001}


@dataclass(frozen=True)
class Example:
    """What one part of a group's loss needs. An objective adds its tensors.

    It waits on the host, and another rank may train on it. So it must hold only tensors and plain
    values, which may be within lists, tuples, dicts and dataclasses.
    """

    members: range
    """The positions in their group of the videos that it stands for."""
    step: int
    """The denoising step that it trains."""
    x_t: Tensor
    """The latents before that step: [B, *latent], or [1, *latent] if the videos share them."""

    @property
    def batch_size(self) -> int:
        return len(self.x_t)

    @property
    def passes(self) -> tuple[int, int]:
        """Examples with equal values must make the same passes. The step decides the expert."""
        return self.step, self.batch_size


E = TypeVar("E", bound=Example)
E_contra = TypeVar("E_contra", bound=Example, contravariant=True)


@dataclass(frozen=True)
class Trajectory(Generic[E]):
    """One batch of a group's videos, as far as it is sampled."""

    members: range
    generators: list[torch.Generator]
    """One for each video, from which all its noise is drawn."""
    latents: Tensor
    """[B, *latent]"""
    examples: list[E]


@dataclass(frozen=True)
class Loss:
    """Each tensor has one entry for each of an example's `members`."""

    values: Tensor
    metrics: dict[str, Tensor]


class Objective(Protocol[E_contra]):
    title: ClassVar[str]
    """Its name on the model card."""
    state: dict[str, Tensor]
    """What it keeps from step to step. A checkpoint saves it, and restores it in place."""

    def __init__(
        self, settings: Any, rollout: RolloutSettings, lora: "Lora", velocity_tolerance: float
    ) -> None: ...

    def losses(
        self, flow: Flow, sampled: E_contra, advantages: Tensor, on_policy: bool
    ) -> Iterator[Loss]:
        """Yield an example's loss in parts, so that only one part's activations are held.

        `advantages` has one entry for each of its members. `on_policy` says that the weights are
        still those that sampled.
        """

    def finish_step(self) -> None:
        """This is called after a step's last update."""


class Sampling(Objective[E], Protocol[E]):
    """An objective that learns from the rewards of its own rollouts."""

    def start_group(self, flow: Flow, group_seed: int, seeds: Sequence[int]) -> list[Trajectory[E]]:
        """Take the steps that a group shares, and divide its videos, one per seed, into batches."""

    def sample(self, flow: Flow, started: Trajectory[E]) -> Trajectory[E]:
        """Denoise one batch to the end, and add an example for each step of the window."""


class Supervised(Objective[E], Protocol[E]):
    """An objective that learns from reference clips, and needs no judge for that."""

    schedule_steps: ClassVar[int]
    """The number of steps of its flows, which have no guidance."""

    def examples(self, flow: Flow, x_0: Tensor, step_seed: int, seed: int) -> list[E]:
        """`x_0` is a clip's latents, [1, *latent]. All clips of a step share `step_seed`."""


@runtime_checkable
class Pooling(Protocol[E]):
    """An objective whose loss needs a sum over a whole group, which may lie on several ranks."""

    def contribution(self, sampled: E, advantages: Tensor) -> Tensor:
        """Return what an example adds to the sum of its group's examples of the same step.

        The advantages of the whole group sum to 0.
        """

    def pooled(self, sampled: E, total: Tensor) -> E:
        """Return the example as `losses` needs it."""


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
