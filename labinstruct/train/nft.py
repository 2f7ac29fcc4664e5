"""DiffusionNFT (arXiv:2509.16117): regress towards a group's better videos, and from its worse.

It needs no log-probabilities. A lagging copy of the adapter samples with plain steps, each video
from its own noise. The videos are then noised afresh, to the levels of the window's steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from labinstruct.models.base import Flow
from labinstruct.models.lora import Lora
from labinstruct.models.sampler import batches, denoise, draw, seeded
from labinstruct.train.advantages import LIMIT
from labinstruct.train.config import NftSettings
from labinstruct.train.objective import Loss
from labinstruct.train.replay import velocity_error


@dataclass(frozen=True)
class Videos:
    members: range
    latents: Tensor
    generators: list[torch.Generator]
    x_t: Tensor
    """Before the window's first step. With `velocity`, it lets the update check its model."""
    velocity: Tensor


class Nft:
    def __init__(
        self,
        settings: NftSettings,
        lora: Lora,
        window: range,
        batch_size: int,
        velocity_tolerance: float,
    ) -> None:
        self._settings, self._lora, self._tolerance = settings, lora, velocity_tolerance
        self._window, self._batch_size = window, batch_size
        self.state = {name: weight.detach().clone() for name, weight in lora.weights.items()}

    def sample(
        self, flow: Flow, start_seed: int, seeds: Sequence[int], record: list[Videos]
    ) -> Iterator[Tensor]:
        step = self._window.start
        for members in batches(len(seeds), self._batch_size):
            generators = seeded([seeds[member] for member in members])
            with self._lora.replaced_by(self.state):
                x_t = denoise(flow, draw(flow, generators), stop=step)
                velocity = flow.velocity(x_t, step)
                x_next = x_t - (flow.sigmas[step] - flow.sigmas[step + 1]) * velocity
                latents = denoise(flow, x_next, start=step + 1)
            record.append(Videos(members, latents, generators, x_t, velocity))
            yield latents

    def losses(
        self, flow: Flow, record: list[Videos], advantages: Tensor, fresh: bool
    ) -> Iterator[Loss]:
        for videos in record:
            goodness = 0.5 + advantages[list(videos.members)] / (2 * LIMIT)
            # A replay costs a pass, so only a group's first batch gets one.
            checked = self._replay(flow, videos) if fresh and videos is record[0] else {}
            for step in self._window:
                loss = self._loss(flow, videos, step, goodness)
                yield replace(loss, metrics=loss.metrics | checked)

    @torch.no_grad()
    def finish_step(self) -> None:
        for name, weight in self._lora.weights.items():
            self.state[name].lerp_(weight, 1 - self._settings.lag)

    def _replay(self, flow: Flow, videos: Videos) -> dict[str, Tensor]:
        # With gradients, a pass takes the same path as in training.
        with self._lora.replaced_by(self.state), torch.enable_grad():
            replayed = flow.velocity(videos.x_t, self._window.start).detach()
        error = velocity_error(replayed, videos.velocity, flow.latent_mask, self._tolerance)
        return {"fresh_velocity_error": error}

    def _loss(self, flow: Flow, videos: Videos, step: int, goodness: Tensor) -> Loss:
        sigma, beta = flow.sigmas[step], self._settings.beta
        noisy = torch.lerp(videos.latents, draw(flow, videos.generators), sigma)
        with self._lora.replaced_by(self.state):
            old = flow.velocity(noisy, step)
        reference = None
        if self._settings.kl:
            with self._lora.disabled():
                reference = flow.velocity(noisy, step)
        velocity = flow.velocity(noisy, step)

        def error(guess: Tensor) -> Tensor:
            """Scaled by its own size, so that every noise level weighs alike."""
            miss = (noisy - sigma * guess - videos.latents)[:, flow.latent_mask]
            return miss.square().mean(dim=1) / miss.detach().abs().mean(dim=1).clamp(min=1e-5)

        change = beta * (velocity - old)
        loss = (
            (goodness * error(old + change) + (1 - goodness) * error(old - change)) * LIMIT / beta
        )
        metrics = {}
        if reference is not None:
            distance = (velocity - reference)[:, flow.latent_mask].square().mean(dim=1)
            loss = loss + self._settings.kl * distance
            metrics["kl"] = distance.detach()
        return Loss(videos.members, loss / len(self._window), metrics)
