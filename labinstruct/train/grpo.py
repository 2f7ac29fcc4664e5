"""GRPO: make the noisy steps of a group's better videos likelier."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from labinstruct.errors import RunStopped
from labinstruct.models.base import Flow
from labinstruct.models.lora import Lora
from labinstruct.models.sampler import Sampler, Transition
from labinstruct.train.config import GrpoSettings
from labinstruct.train.objective import Loss
from labinstruct.train.replay import velocity_error


def clipped_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))


@dataclass(frozen=True)
class Grpo:
    settings: GrpoSettings
    lora: Lora
    sampler: Sampler
    velocity_tolerance: float
    state: dict[str, Tensor] = field(default_factory=dict)

    def sample(
        self, flow: Flow, start_seed: int, seeds: Sequence[int], record: list[Transition]
    ) -> Iterator[Tensor]:
        return self.sampler.group(flow, start_seed, seeds, record)

    def losses(
        self, flow: Flow, record: list[Transition], advantages: Tensor, fresh: bool
    ) -> Iterator[Loss]:
        noisy_step, clip = self.sampler.noisy_step, self.settings.clip
        references = []
        if self.settings.kl:
            with self.lora.disabled():
                references = [noisy_step(flow, taken.before, taken.step) for taken in record]

        for index, taken in enumerate(record):
            policy = noisy_step(flow, taken.before, taken.step)
            ratio = (policy.log_prob(taken.after) - taken.log_prob).exp()
            loss = clipped_loss(ratio, advantages[list(taken.members)], clip)
            distance = (ratio.detach() - 1).abs()
            metrics = {"clip_fraction": (distance > clip).float()}
            if fresh:
                self._check_ratio(distance.max().item())
                metrics["fresh_ratio_error"] = distance
                metrics["fresh_velocity_error"] = velocity_error(
                    policy.velocity, taken.velocity, flow.latent_mask, self.velocity_tolerance
                ).expand_as(loss)
            if references:
                kl = policy.kl(references[index]).expand_as(loss)
                loss = loss + self.settings.kl * kl
                metrics["kl"] = kl.detach()
            yield Loss(taken.members, loss / len(self.sampler.window), metrics)

    def finish_step(self) -> None:
        pass

    def _check_ratio(self, distance: float) -> None:
        if not distance <= self.settings.ratio_tolerance:
            raise RunStopped(
                f"Before any update, the ratio is {distance:.2g} away from 1, past "
                f"grpo.ratio_tolerance ({self.settings.ratio_tolerance:g}). The model does not "
                "repeat its own rollouts, so the gradient would be wrong. Look for dropout or "
                "kernels that are not deterministic, or try model.dtype = 'float32'."
            )
