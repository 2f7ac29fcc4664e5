"""DiffusionNFT (arXiv:2509.16117): regress towards a group's better videos, and from its worse.

It needs no log-probabilities. A lagging copy of the adapter samples with plain steps, each video
from its own noise. The videos are then noised afresh, to the levels of the window's steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from labinstruct.models.family import Flow
from labinstruct.models.lora import Lora
from labinstruct.models.sampler import batches, denoise, draw, seeded
from labinstruct.train.advantages import LIMIT
from labinstruct.train.objective import Loss
from labinstruct.train.recipe import NftSettings


@dataclass(frozen=True)
class Videos:
    members: range
    latents: Tensor
    generators: list[torch.Generator]


class Nft:
    def __init__(self, settings: NftSettings, lora: Lora, window: range, batch_size: int) -> None:
        self._settings, self._lora = settings, lora
        self._window, self._batch_size = window, batch_size
        self.state = {name: weight.detach().clone() for name, weight in lora.weights.items()}

    def sample(
        self, flow: Flow, start_seed: int, seeds: Sequence[int], record: list[Videos]
    ) -> Iterator[Tensor]:
        for members in batches(len(seeds), self._batch_size):
            generators = seeded([seeds[member] for member in members])
            with self._lora.replaced_by(self.state):
                latents = denoise(flow, draw(flow, generators))
            record.append(Videos(members, latents, generators))
            yield latents

    def losses(
        self, flow: Flow, record: list[Videos], advantages: Tensor, fresh: bool
    ) -> Iterator[Loss]:
        for videos in record:
            goodness = 0.5 + advantages[list(videos.members)] / (2 * LIMIT)
            for step in self._window:
                yield self._loss(flow, videos, step, goodness)

    @torch.no_grad()
    def finish_step(self) -> None:
        for name, weight in self._lora.weights.items():
            self.state[name].lerp_(weight, 1 - self._settings.lag)

    def _loss(self, flow: Flow, videos: Videos, step: int, goodness: Tensor) -> Loss:
        sigma, beta = flow.sigmas[step], self._settings.beta
        noisy = torch.lerp(videos.latents, draw(flow, videos.generators), sigma)
        with self._lora.replaced_by(self.state):
            old = flow.velocity(noisy, step)
        reference = None
        if self._settings.kl:
            with self._lora.off():
                reference = flow.velocity(noisy, step)
        velocity = flow.velocity(noisy, step)

        def error(guess: Tensor) -> Tensor:
            """Scaled by its own size, so that every noise level weighs alike."""
            miss = (noisy - sigma * guess - videos.latents)[:, flow.free]
            return miss.square().mean(dim=1) / miss.detach().abs().mean(dim=1).clamp(min=1e-5)

        change = beta * (velocity - old)
        loss = (
            (goodness * error(old + change) + (1 - goodness) * error(old - change)) * LIMIT / beta
        )
        metrics = {}
        if reference is not None:
            distance = (velocity - reference)[:, flow.free].square().mean(dim=1)
            loss = loss + self._settings.kl * distance
            metrics["kl"] = distance.detach()
        return Loss(videos.members, loss / len(self._window), metrics)
