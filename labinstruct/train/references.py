"""Turn the reference clips of a step's tasks into examples, for supervised training."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from einops import rearrange
from torch import Tensor

from labinstruct.data.task import Task
from labinstruct.errors import InputError, RunStopped
from labinstruct.models.base import EncodesVideos, Encoding
from labinstruct.seeds import derive_seed
from labinstruct.train.batch import Batch
from labinstruct.train.clips import Clips
from labinstruct.train.objectives.base import Supervised
from labinstruct.train.plan import Plan
from labinstruct.train.update import Advantages
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import evenly_spaced


@dataclass
class References(Batch):
    def encode(self) -> list[Advantages]:
        """Return each task's weight in the loss. A safety checker's refusal leaves a task out."""
        self.world.barrier()  # the previous step's files are pruned
        own = [n for n in self.world.assign(range(len(self.tasks))) if self._add_examples(n)]
        if not (accepted := set(self.world.gather(own))):
            raise RunStopped(f"The model's safety checker refused every task of step {self.step}.")
        return [[1.0 if slot in accepted else None] for slot in range(len(self.tasks))]

    def _add_examples(self, slot: int) -> bool:
        if self.refusal(slot):
            return False
        flow, encode = self.flow(slot), partial(self._encode_clip, slot)
        latents = self._cached(slot, encode, "clip", self.plan.clips_content or "")["latents"]
        seed, objective = self.plan.recipe.seed, cast(Supervised[Any], self.policy.objective)
        seeds = derive_seed(seed, "levels", self.step), derive_seed(seed, "noise", self.step, slot)
        self._keep(slot, 0, objective.examples(flow, latents.to(self.world.device), *seeds))
        return True

    def _encode_clip(self, slot: int) -> Encoding:
        task, family = self.tasks[slot], cast(EncodesVideos, self.policy.family)
        video = read_reference(self.plan, task).to(self.world.device)
        return {"latents": family.encode_video(self.flow(slot), video)}


def read_reference(plan: Plan, task: Task) -> Tensor:
    """Return [1, 3, frames, height, width], from -1 to 1. The frames span the whole clip."""
    params = plan.rollout_params(task)
    try:
        frames = evenly_spaced(cast(Clips, plan.clips).files[task.id], params.frames, params.fit)
    except VideoError as error:
        raise InputError(f"{error}. Replace or remove this clip, and start a new run.") from None
    return rearrange(torch.from_numpy(frames), "t h w c -> 1 c t h w") / 127.5 - 1
