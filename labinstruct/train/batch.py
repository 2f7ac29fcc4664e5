"""The tasks of one step, and the examples that this rank holds for the update."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import TypeAlias

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from labinstruct.data.task import Task
from labinstruct.distributed.torch_world import CPU, TorchWorld, copied_to
from labinstruct.distributed.world import Job, video_cost
from labinstruct.errors import RunStopped
from labinstruct.files import digest, write_bytes
from labinstruct.models.base import Encoding, Flow, GenerationFailed
from labinstruct.seeds import derive_seed
from labinstruct.train.config import RolloutSettings
from labinstruct.train.objectives.base import Example
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy

ENCODING_FORMAT = 1

ExampleJob: TypeAlias = Job[tuple[int, Example]]
"""An example, with its task's slot."""


@dataclass
class Batch:
    plan: Plan
    policy: Policy
    world: TorchWorld
    step: int
    tasks: Sequence[Task]
    """By slot."""
    lost: Mapping[int, str] = field(default_factory=dict, kw_only=True)
    """Why a slot's task cannot be sampled, such as a plan that failed."""
    _examples: list[ExampleJob] = field(default_factory=list, init=False)
    _last_flow: dict[int, Flow] = field(default_factory=dict, init=False)

    def examples_of(self, update: int) -> list[ExampleJob]:
        """Return the examples from which this update takes those of its tasks."""
        return self._examples

    def flow(self, slot: int) -> Flow:
        """Return the model, conditioned on a task. Only the last one is kept."""
        if slot not in self._last_flow:
            family, task = self.policy.family, self.tasks[slot]
            params = self.plan.rollout_params(task)
            encoding = self._cached(slot, lambda: family.encode(task, params))
            self._last_flow = {slot: family.flow(task, params, encoding)}
        return self._last_flow[slot]

    def refusal(self, slot: int) -> GenerationFailed | None:
        """Encode a task for all ranks. A safety checker's refusal is known before any pass."""
        if slot in self.lost:
            return GenerationFailed(self.lost[slot])
        try:
            self.flow(slot)
        except GenerationFailed as refusal:
            return refusal
        return None

    def prune(self) -> None:
        """Remove the files that the recipe does not keep. One rank calls this, after the update."""
        folder, keeps = self.plan.folder, self.plan.recipe.rollout.keep_encodings
        with suppress(FileNotFoundError):
            shutil.rmtree(folder.segments if keeps else folder.encodings)

    def _require_finite(self, slot: int, latents: Tensor) -> None:
        if not latents.isfinite().all():
            raise RunStopped(
                f"The model's output for {self.tasks[slot].id} is not finite. Start again with a "
                "lower train.learning_rate."
            )

    def _keep(self, slot: int, first_member: int, examples: Sequence[Example]) -> None:
        """The examples wait on the host, since those of a whole step can fill a GPU."""
        for number, example in enumerate(copied_to(examples, CPU)):
            order, cost = (slot, first_member, number), example.batch_size * self._cost(slot)
            self._examples.append(Job(order, cost, example.passes, (slot, example)))

    def _cached(self, slot: int, encode: Callable[[], Encoding], *purpose: str) -> Encoding:
        """The cache is on disk, where all ranks find it. A run's model and tasks cannot change."""
        task, dtype = self.tasks[slot], self.policy.family.transformers["transformer"].dtype
        params = self.plan.rollout_params(task).model_dump_json(exclude={"solver"})
        name = digest(task.id, params, str(dtype), *purpose)
        file = self.plan.folder.encodings / f"v{ENCODING_FORMAT}" / name
        if self.plan.recipe.rollout.segments_of(task) > 1:  # its first frame is new in every step
            content = digest(name, task.instruction, task.first_frame.read_bytes())
            file = self.plan.folder.segments / content
        with suppress(FileNotFoundError, SafetensorError):  # then it is encoded again
            return contiguous(load(file.read_bytes()))
        encoding = contiguous(encode())
        write_bytes(file, save(encoding))
        return encoding

    def _cost(self, slot: int) -> float:
        return video_cost(self.plan.recipe.rollout.clip_frames(self.tasks[slot]))


def contiguous(encoding: Encoding) -> Encoding:
    """Kernels round by memory layout, so a cached and a new encoding must have the same one."""
    return {name: tensor.cpu().contiguous().clone() for name, tensor in encoding.items()}


def drawn_steps(rollout: RolloutSettings, seed: int, step: int, update: int) -> set[int]:
    """Return the denoising steps that an update trains. A step's updates take them in turn.

    All groups of an update share them, so that sharded ranks need the same expert.
    """
    order = Random(derive_seed(seed, "window", step)).sample(rollout.window, rollout.window_size)
    first = update * rollout.steps_per_update
    return {order[n % len(order)] for n in range(first, first + rollout.steps_per_update)}
