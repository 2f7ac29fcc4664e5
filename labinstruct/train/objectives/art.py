"""DiffusionART (arXiv:2610.12572): move the velocity the way in which a group's reward rises.

That direction is the covariance of the reward and the denoised latents. The rollouts are
deterministic, and keep their own velocities, so an update needs no pass for an older policy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from labinstruct.models.base import Flow
from labinstruct.train.config import RolloutSettings
from labinstruct.train.objective_settings import ArtSettings
from labinstruct.train.objectives.base import Example, Loss, Trajectory, velocity_error
from labinstruct.train.objectives.sampling import denoise, from_own_noise

if TYPE_CHECKING:
    from labinstruct.models.lora import Lora


@dataclass(frozen=True)
class ArtExample(Example):
    velocity: Tensor
    """The rollout's prediction at `x_t`."""
    x_0: Tensor
    """The denoised latents, [B, *latent]. Pooling replaces them by the covariance, [*latent]."""


class Art:
    title: ClassVar[str] = "DiffusionART"

    def __init__(
        self,
        settings: ArtSettings,
        rollout: RolloutSettings,
        lora: "Lora",
        velocity_tolerance: float,
    ) -> None:
        self._settings, self._lora, self._tolerance = settings, lora, velocity_tolerance
        self._rollout = rollout
        self.state: dict[str, Tensor] = {}

    def start_group(
        self, flow: Flow, group_seed: int, seeds: Sequence[int]
    ) -> list[Trajectory[ArtExample]]:
        return from_own_noise(flow, seeds, self._rollout.batch_size)

    @torch.no_grad()
    def sample(self, flow: Flow, started: Trajectory[ArtExample]) -> Trajectory[ArtExample]:
        window, visited = self._rollout.window, []
        x_t = denoise(flow, started.latents, stop=window.start)
        for step in window:
            velocity = flow.velocity(x_t, step)
            visited.append((step, x_t, velocity))
            x_t = x_t - (flow.sigmas[step] - flow.sigmas[step + 1]) * velocity
        x_0 = denoise(flow, x_t, start=window.stop)
        examples = [ArtExample(started.members, *state, x_0) for state in visited]
        return replace(started, latents=x_0, examples=examples)

    def contribution(self, sampled: ArtExample, advantages: Tensor) -> Tensor:
        """The sum of these is a multiple of the covariance."""
        return torch.einsum("b,b...->...", advantages, sampled.x_0)

    def pooled(self, sampled: ArtExample, total: Tensor) -> ArtExample:
        return replace(sampled, x_0=total)

    def losses(
        self, flow: Flow, sampled: ArtExample, advantages: Tensor, on_policy: bool
    ) -> Iterator[Loss]:
        settings, mask, reference = self._settings, flow.latent_mask, None
        if settings.kl:
            with self._lora.disabled():
                reference = flow.velocity(sampled.x_t, sampled.step)
        velocity = flow.velocity(sampled.x_t, sampled.step)

        covariance = sampled.x_0[mask]
        direction = covariance / covariance.square().mean().sqrt().clamp(min=1e-12)
        # The velocity is noise minus data, so it must fall where the data should rise.
        target = sampled.velocity[:, mask] - settings.distance * direction
        loss = flow.sigmas[sampled.step] * (velocity[:, mask] - target).square().mean(dim=1)
        metrics = {}
        if on_policy:
            metrics["fresh_velocity_error"] = velocity_error(
                velocity, sampled.velocity, mask, self._tolerance
            )
        if reference is not None:
            distance = (velocity - reference)[:, mask].square().mean(dim=1)
            loss = loss + settings.kl * distance
            metrics["kl"] = distance.detach()
        yield Loss(loss / self._rollout.steps_per_update, metrics)

    def finish_step(self) -> None:
        pass
