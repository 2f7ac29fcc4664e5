"""A denoising step with noise. It is a Gaussian, so what it drew has a log-probability."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from labinstruct.models.base import Flow


@dataclass(frozen=True)
class Gaussian:
    """Where one noisy step may go. Figures are means over the free latents, one per video."""

    mean: Tensor
    std: float
    free: Tensor
    velocity: Tensor
    """The model's prediction, from which the mean follows."""

    def log_prob(self, latents: Tensor) -> Tensor:
        normaliser = math.log(self.std * math.sqrt(2 * math.pi))
        return -self._half_squared_distance(latents) - normaliser

    def kl(self, other: "Gaussian") -> Tensor:
        return self._half_squared_distance(other.mean)

    def _half_squared_distance(self, point: Tensor) -> Tensor:
        return ((point - self.mean)[:, self.free] / self.std).square().mean(dim=1) / 2


NoisyStep: TypeAlias = Callable[[Flow, Tensor, int], Gaussian]
"""From the latents before a step, and its number. Those that are not free take the plain step."""


@dataclass(frozen=True)
class Sde:
    """The SDE that has the same marginals as the flow (Flow-GRPO, arXiv:2505.05470)."""

    level: float

    def __call__(self, flow: Flow, latents: Tensor, step: int) -> Gaussian:
        sigma, sigma_next = flow.sigmas[step : step + 2]
        stride = sigma - sigma_next
        # The formula has a pole at 1, and UniPC starts at 0.999999: the second sigma stands in.
        diffusion = self.level * math.sqrt(sigma / (1 - min(sigma, flow.sigmas[1])))
        velocity = flow.velocity(latents, step)
        predicted_noise = latents + (1 - sigma) * velocity
        drift = velocity + diffusion**2 / (2 * sigma) * predicted_noise * flow.latent_mask
        return Gaussian(
            latents - stride * drift, diffusion * math.sqrt(stride), flow.latent_mask, velocity
        )


@dataclass(frozen=True)
class Cps:
    """Trades some predicted noise for fresh, at the scheduled total (arXiv:2509.05952)."""

    level: float

    def __call__(self, flow: Flow, latents: Tensor, step: int) -> Gaussian:
        sigma, sigma_next = flow.sigmas[step : step + 2]
        angle = self.level * math.pi / 2
        velocity = flow.velocity(latents, step)
        predicted_noise = latents + (1 - sigma) * velocity
        traded = sigma_next * (1 - math.cos(angle)) * predicted_noise * flow.latent_mask
        mean = latents - (sigma - sigma_next) * velocity - traded
        return Gaussian(mean, sigma_next * math.sin(angle), flow.latent_mask, velocity)


NOISES: dict[str, Callable[[float], NoisyStep]] = {"sde": Sde, "cps": Cps}
