"""Turn a step's groups and advantages into updates of the adapter."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import RunStopped
from labinstruct.models.lora import Lora
from labinstruct.train.config import TrainSettings
from labinstruct.train.objective import Objective
from labinstruct.train.rollout import Group, GroupResult

Measurement = tuple[str, float]


class Learner:
    def __init__(
        self, lora: Lora, objective: Objective, settings: TrainSettings, world: TorchWorld
    ) -> None:
        self._weights = list(lora.weights.values())
        self._objective, self._settings, self._world = objective, settings, world
        self.optimizer = torch.optim.AdamW(
            self._weights, settings.learning_rate, weight_decay=settings.weight_decay, foreach=True
        )

    def learn(self, own: Sequence[Group], results: Sequence[GroupResult]) -> dict[str, float]:
        """`own` are this rank's groups, `results` everyone's. Groups that tie are left out."""
        groups = {group.slot: group for group in own}
        useful = [result for result in results if result.has_signal]
        updates = min(self._settings.updates_per_step, len(useful))
        measured: list[Measurement] = []
        for update in range(updates):
            part = useful[update::updates]
            videos = sum(len(result.rewards) for result in part)
            self.optimizer.zero_grad()
            for result in part:
                if group := groups.get(result.slot):
                    measured += self._backward(group, result, videos, fresh=update == 0)
            measured.append(("grad_norm", self.apply()))
        self.optimizer.zero_grad()  # the next rollouts can use the memory
        self._objective.finish_step()

        by_name = defaultdict(list)
        for name, value in self._world.gather(measured):
            by_name[name].append(value)
        return {"updates": updates} | {name: fmean(values) for name, values in by_name.items()}

    def _backward(
        self, group: Group, result: GroupResult, videos: int, fresh: bool
    ) -> Iterator[Measurement]:
        if group.flow is None:
            return
        # Unjudged videos stay in the pass, because GPU kernels round by batch shape.
        known = result.advantages
        advantages = torch.tensor([a or 0.0 for a in known], device=self._world.device)
        for loss in self._objective.losses(group.flow, group.record, advantages, fresh):
            judged = [n for n, member in enumerate(loss.members) if known[member] is not None]
            (loss.values[judged].sum() / videos).backward()
            for name, values in loss.metrics.items():
                yield from ((name, value) for value in values[judged].tolist())

    def apply(self) -> float:
        """Take an optimiser step with all ranks' gradients, and return their norm."""
        self._world.sum_gradients(self._weights)
        norm = torch.nn.utils.clip_grad_norm_(self._weights, self._settings.max_grad_norm)
        if not norm.isfinite():
            raise RunStopped(
                "The gradient is not finite, and was not applied. Try model.dtype = 'float32' "
                "or a lower train.learning_rate."
            )
        self.optimizer.step()
        return norm.item()
