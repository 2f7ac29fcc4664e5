"""The sampler of all training rollouts: Euler steps, some of them with noise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from labinstruct.models.base import Flow
from labinstruct.models.noise import NoisyStep


@dataclass(frozen=True)
class Transition:
    """One noisy step of some videos of a group, as it was taken."""

    members: range
    step: int
    before: Tensor
    """A batch of one, if they all left from the same point."""
    after: Tensor
    log_prob: Tensor
    velocity: Tensor
    """At `before`."""


def batches(count: int, size: int) -> list[range]:
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def draw(flow: Flow, generators: Sequence[torch.Generator]) -> Tensor:
    """Noise from each, drawn on the CPU, so that a seed means the same on every device."""
    noise = [torch.randn(flow.latent_mask.shape, generator=generator) for generator in generators]
    return torch.stack(noise).to(flow.latent_mask.device)


def seeded(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator().manual_seed(seed) for seed in seeds]


@torch.no_grad()
def denoise(flow: Flow, latents: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
    """Plain steps, by default all of them."""
    for step in range(len(flow.sigmas) - 1)[start:stop]:
        stride = flow.sigmas[step] - flow.sigmas[step + 1]
        latents = latents - stride * flow.velocity(latents, step)
    return latents


@dataclass(frozen=True)
class Sampler:
    window: range
    """The steps with noise."""
    noisy_step: NoisyStep
    batch_size: int

    def group(
        self, flow: Flow, start_seed: int, seeds: Sequence[int], taken: list[Transition]
    ) -> Iterator[Tensor]:
        """One video's latents per seed, a batch at a time. The noisy steps are added to `taken`.

        The videos are one until the window parts them, so its first step is the last that the
        model computes once for all.
        """
        generators = seeded(seeds)
        trunk = denoise(flow, draw(flow, seeded([start_seed])), stop=self.window.start)
        taken.append(fork := self._take(flow, trunk, self.window[0], range(len(seeds)), generators))
        for members in batches(len(seeds), self.batch_size):
            latents = fork.after[members.start : members.stop]
            for step in self.window[1:]:
                taken.append(self._take(flow, latents, step, members, generators))
                latents = taken[-1].after
            yield denoise(flow, latents, start=self.window.stop)

    @torch.no_grad()
    def _take(
        self,
        flow: Flow,
        before: Tensor,
        step: int,
        members: range,
        generators: Sequence[torch.Generator],
    ) -> Transition:
        gaussian = self.noisy_step(flow, before, step)
        noise = draw(flow, [generators[member] for member in members])
        after = gaussian.mean + gaussian.std * noise * flow.latent_mask
        return Transition(members, step, before, after, gaussian.log_prob(after), gaussian.velocity)
