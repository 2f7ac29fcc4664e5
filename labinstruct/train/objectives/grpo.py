"""Flow-GRPO (arXiv:2505.05470): make the stochastic steps of a group's better videos likelier.

A stochastic step is a Gaussian, so the latents that it drew have a log-probability.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from labinstruct.errors import RunStopped
from labinstruct.models.base import Flow
from labinstruct.train.config import RolloutSettings
from labinstruct.train.objective_settings import GrpoSettings
from labinstruct.train.objectives.base import Example, Loss, Trajectory, velocity_error
from labinstruct.train.objectives.sampling import batches, denoise, sample_noise, seeded

if TYPE_CHECKING:
    from labinstruct.models.lora import Lora


@dataclass(frozen=True)
class Gaussian:
    """The distribution of x_next. Its methods return a mean over the masked latents, [B]."""

    mean: Tensor
    std: float
    mask: Tensor
    velocity: Tensor
    """The model's prediction, from which the mean follows."""

    def log_prob(self, x_next: Tensor) -> Tensor:
        normaliser = math.log(self.std * math.sqrt(2 * math.pi))
        return -self._half_squared_distance(x_next) - normaliser

    def kl(self, other: "Gaussian") -> Tensor:
        return self._half_squared_distance(other.mean)

    def _half_squared_distance(self, point: Tensor) -> Tensor:
        return ((point - self.mean)[:, self.mask] / self.std).square().mean(dim=1) / 2


def sde_step(flow: Flow, x_t: Tensor, step: int, level: float) -> Gaussian:
    """Take a step of the SDE that has the same marginals as the flow."""
    sigma, sigma_next = flow.sigmas[step : step + 2]
    dt = sigma - sigma_next
    # The formula has a pole at 1, and UniPC starts at 0.999999, so the second sigma stands in.
    diffusion = level * math.sqrt(sigma / (1 - min(sigma, flow.sigmas[1])))
    velocity = flow.velocity(x_t, step)
    predicted_noise = x_t + (1 - sigma) * velocity
    drift = velocity + diffusion**2 / (2 * sigma) * predicted_noise * flow.latent_mask
    return Gaussian(x_t - dt * drift, diffusion * math.sqrt(dt), flow.latent_mask, velocity)


def cps_step(flow: Flow, x_t: Tensor, step: int, level: float) -> Gaussian:
    """Replace some predicted noise by fresh noise, at the scheduled total (arXiv:2509.05952)."""
    sigma, sigma_next = flow.sigmas[step : step + 2]
    angle = level * math.pi / 2
    velocity = flow.velocity(x_t, step)
    predicted_noise = x_t + (1 - sigma) * velocity
    replaced = sigma_next * (1 - math.cos(angle)) * predicted_noise * flow.latent_mask
    mean = x_t - (sigma - sigma_next) * velocity - replaced
    return Gaussian(mean, sigma_next * math.sin(angle), flow.latent_mask, velocity)


STOCHASTIC_STEPS = {"sde": sde_step, "cps": cps_step}


def clipped_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))


@dataclass(frozen=True)
class Transition(Example):
    """One stochastic step, as it was sampled. The first is one example for the whole group."""

    velocity: Tensor
    """The prediction at `x_t`, of the same shape."""
    x_next: Tensor
    """[B, *latent], or [G, *latent] at the first step."""
    log_prob: Tensor
    """One for each row of `x_next`."""


class Grpo:
    title: ClassVar[str] = "GRPO"

    def __init__(
        self,
        settings: GrpoSettings,
        rollout: RolloutSettings,
        lora: "Lora",
        velocity_tolerance: float,
    ) -> None:
        self._settings, self._lora, self._tolerance = settings, lora, velocity_tolerance
        self._window, self._batch_size = rollout.window, rollout.batch_size
        self._steps_per_update = rollout.steps_per_update
        self._policy = partial(STOCHASTIC_STEPS[rollout.noise], level=rollout.noise_level)
        self.state: dict[str, Tensor] = {}

    def start_group(
        self, flow: Flow, group_seed: int, seeds: Sequence[int]
    ) -> list[Trajectory[Transition]]:
        """A group shares one trajectory until its first stochastic step, so that runs only once."""
        generators, step = seeded(seeds), self._window.start
        shared = denoise(flow, sample_noise(flow, seeded([group_seed])), stop=step)
        first = self._transition(flow, shared, step, range(len(seeds)), generators)
        started = []
        for members in batches(len(seeds), self._batch_size):
            rows = slice(members.start, members.stop)
            examples = [first] if members.start == 0 else []
            started.append(Trajectory(members, generators[rows], first.x_next[rows], examples))
        return started

    def sample(self, flow: Flow, started: Trajectory[Transition]) -> Trajectory[Transition]:
        x_t, transitions = started.latents, list(started.examples)
        for step in self._window[1:]:
            transitions.append(
                self._transition(flow, x_t, step, started.members, started.generators)
            )
            x_t = transitions[-1].x_next
        latents = denoise(flow, x_t, start=self._window.stop)
        return replace(started, latents=latents, examples=transitions)

    def losses(
        self, flow: Flow, sampled: Transition, advantages: Tensor, on_policy: bool
    ) -> Iterator[Loss]:
        settings, reference = self._settings, None
        if settings.kl:
            with self._lora.disabled():
                reference = self._policy(flow, sampled.x_t, sampled.step)

        policy = self._policy(flow, sampled.x_t, sampled.step)
        ratio = (policy.log_prob(sampled.x_next) - sampled.log_prob).exp()  # [B]
        loss = clipped_loss(ratio, advantages, settings.clip)
        distance = (ratio.detach() - 1).abs()
        metrics = {"clip_fraction": (distance > settings.clip).float()}
        if on_policy:
            self._check_ratio(distance.max().item())
            metrics["fresh_ratio_error"] = distance
            metrics["fresh_velocity_error"] = velocity_error(
                policy.velocity, sampled.velocity, flow.latent_mask, self._tolerance
            ).expand_as(loss)
        if reference is not None:
            kl = policy.kl(reference).expand_as(loss)
            loss = loss + settings.kl * kl
            metrics["kl"] = kl.detach()
        yield Loss(loss / self._steps_per_update, metrics)

    def finish_step(self) -> None:
        pass

    @torch.no_grad()
    def _transition(
        self,
        flow: Flow,
        x_t: Tensor,
        step: int,
        members: range,
        generators: Sequence[torch.Generator],
    ) -> Transition:
        policy = self._policy(flow, x_t, step)
        x_next = policy.mean + policy.std * sample_noise(flow, generators) * flow.latent_mask
        return Transition(members, step, x_t, policy.velocity, x_next, policy.log_prob(x_next))

    def _check_ratio(self, distance: float) -> None:
        if not distance <= self._settings.ratio_tolerance:
            raise RunStopped(
                f"Before any update, the ratio is {distance:.2g} away from 1, past "
                f"grpo.ratio_tolerance ({self._settings.ratio_tolerance:g}). The model does not "
                "repeat its own rollouts, so the gradient would be wrong. Look for dropout or "
                "kernels that are not deterministic, or try model.dtype = 'float32'."
            )
