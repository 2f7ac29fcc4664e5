"""GRPO: make the noisy steps of a group's better videos likelier."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from labinstruct.errors import RunStopped
from labinstruct.models.family import Flow
from labinstruct.models.lora import Lora
from labinstruct.models.sampler import Transition, noisy_step, sample
from labinstruct.train.objective import Loss
from labinstruct.train.recipe import GrpoSettings


def clipped_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))


@dataclass(frozen=True)
class Grpo:
    settings: GrpoSettings
    lora: Lora
    window: range
    noise_level: float

    def sample(
        self, flow: Flow, start_seed: int, seeds: Sequence[int]
    ) -> tuple[Tensor, list[Transition]]:
        return sample(flow, start_seed, seeds, self.window, self.noise_level)

    def losses(
        self, flow: Flow, record: list[Transition], advantages: Tensor, fresh: bool
    ) -> Iterator[Loss]:
        references = []
        if self.settings.kl:
            with self.lora.off():
                references = [noisy_step(flow, t.before, t.step, self.noise_level) for t in record]

        for index, taken in enumerate(record):
            policy = noisy_step(flow, taken.before, taken.step, self.noise_level)
            ratio = (policy.log_prob(taken.after) - taken.log_prob).exp()
            loss = clipped_loss(ratio, advantages, self.settings.clip)
            distance = (ratio.detach() - 1).abs()
            metrics = {"clip_fraction": (distance > self.settings.clip).float()}
            if fresh:
                self._check_ratio(distance.max().item())
                metrics["fresh_ratio_error"] = distance
            if references:
                kl = policy.kl(references[index])
                loss = loss + self.settings.kl * kl
                metrics["kl"] = kl.detach()
            yield Loss(loss / len(record), metrics)

    def _check_ratio(self, distance: float) -> None:
        if not distance <= self.settings.ratio_tolerance:
            raise RunStopped(
                f"Before any update, the ratio is {distance:.2g} away from 1, past "
                f"grpo.ratio_tolerance ({self.settings.ratio_tolerance:g}). The model does not "
                "repeat its own rollouts, so the gradient would be wrong. Look for dropout or "
                "kernels that are not deterministic, or try model.dtype = 'float32'."
            )
