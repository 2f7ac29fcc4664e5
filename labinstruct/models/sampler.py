"""The sampler of all training rollouts: Euler steps, some of them with noise.

A noisy step follows the SDE that has the same marginals as the flow (Flow-GRPO,
arXiv:2505.05470). It is a Gaussian, so what it drew has a log-probability. Latents
that are not free take the plain step all the same.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from labinstruct.models.family import Flow


@dataclass(frozen=True)
class Gaussian:
    """Where one noisy step may go. Figures are means over the free latents, one per video."""

    mean: Tensor
    std: float
    free: Tensor

    def log_prob(self, latents: Tensor) -> Tensor:
        normaliser = math.log(self.std * math.sqrt(2 * math.pi))
        return -self._half_squared_distance(latents) - normaliser

    def kl(self, other: "Gaussian") -> Tensor:
        return self._half_squared_distance(other.mean)

    def _half_squared_distance(self, point: Tensor) -> Tensor:
        return ((point - self.mean)[:, self.free] / self.std).square().mean(dim=1) / 2


@dataclass(frozen=True)
class Transition:
    """One noisy step of a batch of videos, as it was taken."""

    step: int
    before: Tensor
    after: Tensor
    log_prob: Tensor


def noisy_step(flow: Flow, latents: Tensor, step: int, noise_level: float) -> Gaussian:
    sigma, sigma_next = flow.sigmas[step : step + 2]
    stride = sigma - sigma_next
    # The formula has a pole at 1, and UniPC starts at 0.999999: the second sigma stands in.
    diffusion = noise_level * math.sqrt(sigma / (1 - min(sigma, flow.sigmas[1])))
    velocity = flow.velocity(latents, step)
    predicted_noise = latents + (1 - sigma) * velocity
    drift = velocity + diffusion**2 / (2 * sigma) * predicted_noise * flow.free
    return Gaussian(latents - stride * drift, diffusion * math.sqrt(stride), flow.free)


@torch.no_grad()
def sample(
    flow: Flow, start_seed: int, seeds: Sequence[int], window: Container[int], noise_level: float
) -> tuple[Tensor, list[Transition]]:
    """One video's latents per seed. All start from the same noise and part ways in `window`."""
    start = _noise(flow, torch.Generator().manual_seed(start_seed))
    latents = torch.stack([start] * len(seeds))
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    transitions = []
    for step in range(len(flow.sigmas) - 1):
        if step in window:
            gaussian = noisy_step(flow, latents, step, noise_level)
            noise = torch.stack([_noise(flow, generator) for generator in generators])
            after = gaussian.mean + gaussian.std * noise * flow.free
            transitions.append(Transition(step, latents, after, gaussian.log_prob(after)))
            latents = after
        else:
            stride = flow.sigmas[step] - flow.sigmas[step + 1]
            latents = latents - stride * flow.velocity(latents, step)
    return latents, transitions


def _noise(flow: Flow, generator: torch.Generator) -> Tensor:
    """Drawn on the CPU, so that a seed means the same on every device."""
    return torch.randn(flow.free.shape, generator=generator).to(flow.free.device)
