"""From rewards to advantages, and from advantages to updates of the adapter."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev
from typing import Any, TypeAlias

import torch

from labinstruct.distributed.torch_world import TorchWorld, copied_to
from labinstruct.errors import InputError, RunStopped
from labinstruct.models.base import Flow
from labinstruct.models.lora import Lora
from labinstruct.train.batch import Batch, ExampleJob
from labinstruct.train.config import TrainSettings
from labinstruct.train.objectives.base import MAX_ADVANTAGE, Example, Objective, Pooling

EPSILON = 1e-4

Advantages: TypeAlias = list[float | None]
"""One for each video of a group. A video that has no reward has None."""
Measurement: TypeAlias = tuple[str, float]


def group_advantages(rewards: Sequence[float | None], refused: Sequence[bool] = ()) -> Advantages:
    """Standardise the rewards within their group. A video without a reward leaves the group.

    If all rewards are equal, the videos that were `refused` still rank below the others.
    """
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2 and any(refused):
        pairs = zip(rewards, refused, strict=True)
        return group_advantages([None if r is None else float(not is_last) for r, is_last in pairs])
    if len(set(known)) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean, scale = fmean(known), pstdev(known) + EPSILON

    def advantage(reward: float) -> float:
        return max(-MAX_ADVANTAGE, min(MAX_ADVANTAGE, (reward - mean) / scale))

    return [None if reward is None else advantage(reward) for reward in rewards]


def has_signal(advantages: Advantages) -> bool:
    """A group whose rewards all tie has no gradient."""
    return any(advantages)


def _centred(advantages: Advantages) -> Advantages:
    """In a large group, clipping may move the mean away from 0."""
    mean = fmean(advantage for advantage in advantages if advantage is not None)
    return [None if advantage is None else advantage - mean for advantage in advantages]


class Updater:
    def __init__(
        self, lora: Lora, objective: Objective[Any], settings: TrainSettings, world: TorchWorld
    ) -> None:
        self._weights = list(lora.weights.values())
        self._objective, self._settings, self._world = objective, settings, world
        self.optimizer = torch.optim.AdamW(
            self._weights, settings.learning_rate, weight_decay=settings.weight_decay, foreach=True
        )

    def update(self, step: int, batch: Batch, advantages: Sequence[Advantages]) -> dict[str, float]:
        """Make a step's updates, and return their metrics. `advantages` has all ranks' groups."""
        slots = [slot for slot, of_group in enumerate(advantages) if has_signal(of_group)]
        updates = min(self._settings.updates_per_step, len(slots))
        learning_rate = self._learning_rate(step)
        self.optimizer.param_groups[0]["lr"] = learning_rate

        before = self._sample_of_weights()
        measured: list[Measurement] = []
        for update in range(updates):
            minibatch = slots[update::updates]
            videos = sum(a is not None for slot in minibatch for a in advantages[slot])
            self.optimizer.zero_grad()
            jobs = [job for job in batch.examples_of(update) if job.item[0] in minibatch]
            totals = self._pooled_totals(jobs, advantages)
            for (slot, example), is_padding in self._world.distribute(jobs):
                if isinstance(self._objective, Pooling):
                    total = totals[slot, example.step].to(self._world.device)
                    example = self._objective.pooled(example, total)
                own = [None if is_padding else advantages[slot][n] for n in example.members]
                measured += self._backward(batch.flow(slot), example, own, videos, update == 0)
            measured.append(("grad_norm", self.apply_gradients()))
        self.optimizer.zero_grad()  # the next rollouts can use the memory
        self._objective.finish_step()
        if updates:
            change = (self._sample_of_weights() - before).norm() / before.norm()
            measured.append(("adapter_change", change.item()))

        by_name = defaultdict(list)
        for name, value in self._world.gather(measured):
            by_name[name].append(value)
        means = {name: fmean(values) for name, values in by_name.items()}
        return {"updates": updates, "learning_rate": learning_rate} | means

    def apply_gradients(self) -> float:
        """Take an optimiser step with the sum of all ranks' gradients, and return its norm."""
        self._world.sum_gradients(self._weights)
        norm = torch.nn.utils.clip_grad_norm_(self._weights, self._settings.max_grad_norm)
        if not norm.isfinite():
            raise RunStopped(
                "The gradient is not finite, and was not applied. Try model.dtype = 'float32' "
                "or a lower train.learning_rate."
            )
        self.optimizer.step()
        return norm.item()

    def _pooled_totals(
        self, jobs: Sequence[ExampleJob], advantages: Sequence[Advantages]
    ) -> dict[tuple[int, int], torch.Tensor]:
        """Return the sum of each group's contributions on the host, by slot and denoising step."""
        if not isinstance(self._objective, Pooling):
            return {}
        parts = []
        for job in jobs:
            slot, example = job.item
            centred = _centred(advantages[slot])
            own = self._filled([centred[n] for n in example.members])
            part = self._objective.contribution(copied_to(example, self._world.device), own).cpu()
            parts.append((job.order, (slot, example.step), part))
        totals: dict[tuple[int, int], torch.Tensor] = {}
        # In a fixed order, a sum is rounded in the same way on any number of ranks.
        for _, key, part in sorted(self._world.gather(parts), key=lambda each: each[0]):
            totals[key] = totals.get(key, 0) + part
        return totals

    def _filled(self, advantages: Advantages) -> torch.Tensor:
        """Videos without an advantage stay in a pass, because GPU kernels round by batch shape."""
        return torch.tensor([a or 0.0 for a in advantages], device=self._world.device)

    def _sample_of_weights(self) -> torch.Tensor:
        """Copy a hundredth of the adapter, since a whole copy can take a gigabyte."""
        return torch.cat([weight.detach().flatten()[::101] for weight in self._weights])

    def _learning_rate(self, step: int) -> float:
        settings = self._settings
        if step < settings.warmup_steps:
            return settings.learning_rate * step / settings.warmup_steps
        return settings.learning_rate

    def _backward(
        self, flow: Flow, example: Example, advantages: Advantages, videos: int, on_policy: bool
    ) -> Iterator[Measurement]:
        """Add one example's share of the mean loss over `videos` videos to the gradients."""
        rows = [row for row, advantage in enumerate(advantages) if advantage is not None]
        for loss in self._objective.losses(flow, example, self._filled(advantages), on_policy):
            for name, values in [("loss", loss.values), *loss.metrics.items()]:
                if values.shape != (len(advantages),):  # a broadcast would train on the wrong sum
                    raise InputError(
                        f"The objective's {name} has the shape {list(values.shape)}, but needs "
                        f"one entry for each of the example's {len(advantages)} videos."
                    )
            (loss.values[rows].sum() / videos).backward()
            for name, values in loss.metrics.items():
                yield from ((name, value) for value in values[rows].tolist())
