"""Seeded noise and Euler steps, from which every objective builds its rollouts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from labinstruct.models.base import Flow
from labinstruct.train.objectives.base import Trajectory


def batches(count: int, size: int) -> list[range]:
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def from_own_noise(flow: Flow, seeds: Sequence[int], batch_size: int) -> list[Trajectory[Any]]:
    """Start a group whose videos share nothing."""
    started: list[Trajectory[Any]] = []
    for members in batches(len(seeds), batch_size):
        generators = seeded(seeds[members.start : members.stop])
        started.append(Trajectory(members, generators, sample_noise(flow, generators), []))
    return started


def seeded(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def sample_noise(flow: Flow, generators: Sequence[torch.Generator]) -> Tensor:
    """Return [B, *latent]. It is drawn on the CPU, so a seed means the same on every device."""
    noise = [torch.randn(flow.latent_mask.shape, generator=generator) for generator in generators]
    return torch.stack(noise).to(flow.latent_mask.device)


@torch.no_grad()
def denoise(flow: Flow, x_t: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
    """Take deterministic Euler steps from `start` to `stop`, which by default is all of them."""
    for step in range(len(flow.sigmas) - 1)[start:stop]:
        dt = flow.sigmas[step] - flow.sigmas[step + 1]
        x_t = x_t - dt * flow.velocity(x_t, step)
    return x_t
