"""Supervised fine-tuning: the flow-matching loss on each task's reference clip."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from labinstruct.models.base import Flow
from labinstruct.train.config import RolloutSettings
from labinstruct.train.objective_settings import SFT_SCHEDULE_STEPS, SftSettings
from labinstruct.train.objectives.base import Example, Loss
from labinstruct.train.objectives.sampling import sample_noise, seeded

if TYPE_CHECKING:
    from labinstruct.models.lora import Lora


@dataclass(frozen=True)
class SftExample(Example):
    target: Tensor
    """Noise minus data."""


class Sft:
    title: ClassVar[str] = "supervised fine-tuning"
    schedule_steps: ClassVar[int] = SFT_SCHEDULE_STEPS

    def __init__(
        self,
        settings: SftSettings,
        rollout: RolloutSettings,
        lora: "Lora",
        velocity_tolerance: float,
    ) -> None:
        self._levels = settings.noise_levels
        self.state: dict[str, Tensor] = {}

    def examples(self, flow: Flow, x_0: Tensor, step_seed: int, seed: int) -> list[SftExample]:
        offset, generators, examples = Random(step_seed).random(), seeded([seed]), []
        for level in range(self._levels):
            step = int((level + offset) / self._levels * (len(flow.sigmas) - 1))
            noise = sample_noise(flow, generators)
            x_t = torch.lerp(x_0, noise, flow.sigmas[step])
            examples.append(SftExample(range(1), step, x_t, noise - x_0))
        return examples

    def losses(
        self, flow: Flow, sampled: SftExample, advantages: Tensor, on_policy: bool
    ) -> Iterator[Loss]:
        error = flow.velocity(sampled.x_t, sampled.step) - sampled.target
        loss = error[:, flow.latent_mask].square().mean(dim=1)
        yield Loss(loss / self._levels, {"loss": loss.detach()})

    def finish_step(self) -> None:
        pass
