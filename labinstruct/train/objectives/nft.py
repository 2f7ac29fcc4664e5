"""DiffusionNFT (arXiv:2509.16117): regress towards a group's better videos, and from its worse.

It needs no log-probabilities. An exponential moving average (EMA) of the adapter samples with
deterministic steps, each video from its own noise. For the loss, the videos are noised again to
the levels of the window's steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from labinstruct.models.base import Flow
from labinstruct.train.config import RolloutSettings
from labinstruct.train.objective_settings import NftSettings
from labinstruct.train.objectives.base import (
    MAX_ADVANTAGE,
    Example,
    Loss,
    Trajectory,
    velocity_error,
)
from labinstruct.train.objectives.sampling import denoise, from_own_noise, sample_noise

if TYPE_CHECKING:
    from labinstruct.models.lora import Lora


@dataclass(frozen=True)
class NftExample(Example):
    """Its `x_t` is `x_0` with fresh noise."""

    x_0: Tensor
    """The denoised latents, [B, *latent]."""
    visited: tuple[Tensor, Tensor]
    """The rollout's latents at the window's start, and the velocity there. The update repeats that
    pass to check its model."""


class Nft:
    title: ClassVar[str] = "DiffusionNFT"

    def __init__(
        self,
        settings: NftSettings,
        rollout: RolloutSettings,
        lora: "Lora",
        velocity_tolerance: float,
    ) -> None:
        self._settings, self._lora, self._tolerance = settings, lora, velocity_tolerance
        self._window, self._batch_size = rollout.window, rollout.batch_size
        self._steps_per_update = rollout.steps_per_update
        self.state = {name: weight.detach().clone() for name, weight in lora.weights.items()}
        """The EMA of the adapter."""
        self._has_replayed = False

    def start_group(
        self, flow: Flow, group_seed: int, seeds: Sequence[int]
    ) -> list[Trajectory[NftExample]]:
        return from_own_noise(flow, seeds, self._batch_size)

    def sample(self, flow: Flow, started: Trajectory[NftExample]) -> Trajectory[NftExample]:
        step = self._window.start
        with self._lora.replaced_by(self.state):
            x_t = denoise(flow, started.latents, stop=step)
            velocity = flow.velocity(x_t, step)
            x_next = x_t - (flow.sigmas[step] - flow.sigmas[step + 1]) * velocity
            x_0 = denoise(flow, x_next, start=step + 1)
        examples = []
        for step in self._window:
            noised = torch.lerp(x_0, sample_noise(flow, started.generators), flow.sigmas[step])
            examples.append(NftExample(started.members, step, noised, x_0, (x_t, velocity)))
        return replace(started, latents=x_0, examples=examples)

    def losses(
        self, flow: Flow, sampled: NftExample, advantages: Tensor, on_policy: bool
    ) -> Iterator[Loss]:
        reward_weight = 0.5 + advantages / (2 * MAX_ADVANTAGE)  # [B]
        checked = {}
        if on_policy and not self._has_replayed:  # a replay costs a pass, so only once a step
            checked["fresh_velocity_error"] = self._replay_error(flow, sampled)
            self._has_replayed = True
        loss = self._loss(flow, sampled, reward_weight)
        yield replace(loss, metrics=loss.metrics | checked)

    @torch.no_grad()
    def finish_step(self) -> None:
        self._has_replayed = False
        for name, weight in self._lora.weights.items():
            self.state[name].lerp_(weight, 1 - self._settings.lag)

    def _replay_error(self, flow: Flow, sampled: NftExample) -> Tensor:
        x_t, velocity = sampled.visited
        # With gradients, a pass takes the same path as in training.
        with self._lora.replaced_by(self.state), torch.enable_grad():
            replayed = flow.velocity(x_t, self._window.start).detach()
        return velocity_error(replayed, velocity, flow.latent_mask, self._tolerance)

    def _loss(self, flow: Flow, sampled: NftExample, reward_weight: Tensor) -> Loss:
        step, x_t, x_0 = sampled.step, sampled.x_t, sampled.x_0
        sigma, beta = flow.sigmas[step], self._settings.beta
        with self._lora.replaced_by(self.state):
            old = flow.velocity(x_t, step)
        reference = None
        if self._settings.kl:
            with self._lora.disabled():
                reference = flow.velocity(x_t, step)
        velocity = flow.velocity(x_t, step)

        def error(prediction: Tensor) -> Tensor:
            """Return [B], scaled by its own size, so that every noise level has equal weight."""
            miss = (x_t - sigma * prediction - x_0)[:, flow.latent_mask]
            return miss.square().mean(dim=1) / miss.detach().abs().mean(dim=1).clamp(min=1e-5)

        change = beta * (velocity - old)
        loss = reward_weight * error(old + change) + (1 - reward_weight) * error(old - change)
        loss = loss * MAX_ADVANTAGE / beta
        metrics = {}
        if reference is not None:
            distance = (velocity - reference)[:, flow.latent_mask].square().mean(dim=1)
            loss = loss + self._settings.kl * distance
            metrics["kl"] = distance.detach()
        return Loss(loss / self._steps_per_update, metrics)
