"""An objective of your own: the flow-matching loss on the videos that beat their group's mean.

    [train]
    objective = "../examples/my_objective.py:RewardWeighted"  # relative to the recipe

    [objective]
    max_weight = 1

docs/extending.md describes the methods.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from labinstruct.models import Flow
from labinstruct.train.objectives import (
    Example,
    Loss,
    RolloutSettings,
    Settings,
    Trajectory,
    denoise,
    from_own_noise,
    sample_noise,
)


class WeightSettings(Settings):
    max_weight: float = Field(2, gt=0)
    """A video's weight in the loss is its advantage, clipped to between 0 and this value."""


@dataclass(frozen=True)
class NoisedVideo(Example):
    target: Tensor
    """The velocity at `x_t`, on the straight path from its noise to the sampled video."""


class RewardWeighted:
    title = "reward-weighted regression"
    settings_class = WeightSettings

    def __init__(
        self,
        settings: WeightSettings,
        rollout: RolloutSettings,
        lora: Any,
        velocity_tolerance: float,
    ) -> None:
        self.settings, self.rollout = settings, rollout
        self.state: dict[str, Tensor] = {}  # tensors that a checkpoint saves and restores

    def start_group(
        self, flow: Flow, group_seed: int, seeds: Sequence[int]
    ) -> list[Trajectory[NoisedVideo]]:
        return from_own_noise(flow, seeds, self.rollout.batch_size)

    def sample(self, flow: Flow, started: Trajectory[NoisedVideo]) -> Trajectory[NoisedVideo]:
        x_0, examples = denoise(flow, started.latents), []
        for step in self.rollout.window:
            noise = sample_noise(flow, started.generators)
            x_t = torch.lerp(x_0, noise, flow.sigmas[step])
            examples.append(NoisedVideo(started.members, step, x_t, target=noise - x_0))
        return replace(started, latents=x_0, examples=examples)

    def losses(
        self, flow: Flow, sampled: NoisedVideo, advantages: Tensor, on_policy: bool
    ) -> Iterator[Loss]:
        error = flow.velocity(sampled.x_t, sampled.step) - sampled.target
        loss = error[:, flow.latent_mask].square().mean(dim=1)  # [B]
        weights = advantages.clamp(0, self.settings.max_weight)  # [B]
        yield Loss(weights * loss / self.rollout.steps_per_update, {"flow_loss": loss.detach()})

    def finish_step(self) -> None:
        pass
