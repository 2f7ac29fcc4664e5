"""A rehearsal runs the real code on a model without weights, and counts FLOPs and memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights

from labinstruct.benchmark.task import Level, Task
from labinstruct.distributed.sharding import weights_to_shard
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.models.base import Family
from labinstruct.models.loading import precision
from labinstruct.models.lora import Lora
from labinstruct.models.placement import networks, offloaded, place
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationParams, LoadingSettings
from labinstruct.models.speed import store_in_float8
from labinstruct.models.weightless import load_weightless, weight_bytes
from labinstruct.train.config import Recipe
from labinstruct.train.objectives.base import Objective
from labinstruct.train.planning.accelerator import DEVICE, CopiedToHost, FakeAccelerator
from labinstruct.train.planning.layouts import from_layout, layout_of, signature
from labinstruct.train.planning.schedule import BlockCosts
from labinstruct.train.policy import add_adapter, objective_of
from labinstruct.train.update import Updater

# While a sharded block runs, a GPU holds its weights, the all-gather buffer and another's block.
GATHERED_BLOCKS = 3

ParamsByLevel = Mapping[Level, tuple[Task, GenerationParams]]


@dataclass
class Work:
    flops: BlockCosts = field(default_factory=lambda: np.zeros(0))
    peak_bytes: int = 0
    """The peak memory above what was allocated when the work began."""
    vae_peak_bytes: int = 0
    """The same measure, for the time during which the VAE runs."""


@dataclass(frozen=True)
class GroupWork:
    encoding: Work
    sampling: Work
    decoding: Work
    update: Work
    held_bytes: int
    """The memory that the group keeps from its rollouts until the step ends."""

    @property
    def sampling_and_decoding(self) -> BlockCosts:
        return np.concatenate([self.sampling.flops, self.decoding.flops])


@dataclass(frozen=True)
class Rehearsal:
    """What one GPU does for one task of each level."""

    model: Model
    family: Family
    videos: Mapping[Level, Work]
    groups: Mapping[Level, GroupWork] = field(default_factory=dict)
    optimizer_step: Work = field(default_factory=Work)
    state_bytes: int = 0
    """The memory of the optimiser's state and of the objective's."""
    final_videos: Mapping[Level, Work] = field(default_factory=dict)
    """The videos of a run's final evaluation."""

    def weight_bytes(self, loading: LoadingSettings, shards: int) -> float:
        """Return the size of the weights that stay on each GPU."""
        on_cpu = offloaded(self.family, self.model.spec, loading)
        parts = networks(self.family)
        resident = sum(weight_bytes(parts[name]) for name in parts.keys() - on_cpu)
        if shards == 1:
            return resident
        blocks = [
            sum(weight.nbytes for weight in weights)
            for transformer in self.family.transformers.values()
            for weights in weights_to_shard(transformer, self.family.block_classes).values()
        ]
        return resident - sum(blocks) * (1 - 1 / shards) + GATHERED_BLOCKS * max(blocks)

    def offloaded_vae_bytes(self, loading: LoadingSettings) -> int:
        if "vae" in offloaded(self.family, self.model.spec, loading):
            return weight_bytes(self.family.pipeline.vae)
        return 0


def rehearse_training(
    model: Model,
    recipe: Recipe,
    rollouts: ParamsByLevel,
    videos: ParamsByLevel,
    final_videos: ParamsByLevel | None = None,
) -> Rehearsal:
    family = load_weightless(model, DEVICE, recipe.model.dtype, recipe.model)
    with init_empty_weights():
        lora = add_adapter(family, recipe)
    with _counting(model, family) as counter:
        objective = objective_of(recipe, lora, DEVICE)
        updater = Updater(lora, objective, recipe.train, TorchWorld(DEVICE))
        with counter.work():
            updater.apply_gradients()  # the first step allocates the optimiser's state
        updater.optimizer.zero_grad()
        state_bytes = counter.accelerator.live_bytes
        with counter.work() as optimizer_step:
            _add_gradients(lora)
            updater.apply_gradients()
        updater.optimizer.zero_grad()

        groups = {
            level: _group(counter, family, lora, objective, recipe.rollout.group_size, *each)
            for level, each in rollouts.items()
        }
        generated = {level: _video(counter, family, *each) for level, each in videos.items()}
        final = {
            level: _video(counter, family, *each) for level, each in (final_videos or {}).items()
        }
    return Rehearsal(model, family, generated, groups, optimizer_step, state_bytes, final)


def rehearse_evaluation(
    model: Model, loading: LoadingSettings, lora_rank: int | None, videos: ParamsByLevel
) -> Rehearsal:
    family = load_weightless(model, DEVICE, "auto", loading)
    if lora_rank:
        with init_empty_weights():
            lora = Lora(family, lora_rank, lora_rank, seed=0)
        for weight in lora.weights.values():  # the loader of diffusers rounds them too
            weight.data = weight.data.to(precision("auto", DEVICE))
    store_in_float8(family, loading)
    with _counting(model, family) as counter:
        generated = {level: _video(counter, family, *each) for level, each in videos.items()}
    return Rehearsal(model, family, generated)


def _video(counter: "Counter", family: Family, task: Task, params: GenerationParams) -> Work:
    with counter.work() as work, suppress(CopiedToHost):
        family.generate(task, params, seed=0)
    return work


def _group(
    counter: "Counter",
    family: Family,
    lora: Lora,
    objective: Objective[Any],
    size: int,
    task: Task,
    params: GenerationParams,
) -> GroupWork:
    """The whole group is sampled, but only its first batch is decoded and trained on."""
    held_before = counter.accelerator.live_bytes
    with counter.work() as encoding:
        flow = family.flow(task, params, family.encode(task, params))
    with counter.work() as sampling:
        trajectories = list(objective.sample(flow, 0, range(size)))
    held_bytes = counter.accelerator.live_bytes - held_before
    first = trajectories[0]
    with counter.work() as decoding, suppress(CopiedToHost):
        flow.decode(first.latents)
    decoding.flops *= size / len(first.members)

    parts = []
    losses = objective.losses(flow, [first], torch.ones(size, device=DEVICE), on_policy=False)
    while True:
        with counter.work() as part:
            _add_gradients(lora)
            if loss := next(losses, None):
                loss.values.sum().backward()
        for weight in lora.weights.values():
            weight.grad = None
        if loss is None:
            break
        parts.append(_repeated(part, size / len(loss.members)))
    update = Work(np.concatenate([p.flops for p in parts]), max(p.peak_bytes for p in parts))
    return GroupWork(encoding, sampling, decoding, update, held_bytes)


def _repeated(work: Work, times: float) -> Work:
    """Scale one batch's work to the group. `times` is fractional if the last batch is smaller."""
    batches = int(np.ceil(times))
    return replace(work, flops=np.tile(work.flops, batches) * times / batches)


def _add_gradients(lora: Lora) -> None:
    for weight in lora.weights.values():
        weight.grad = torch.zeros_like(weight)


@contextmanager
def _counting(model: Model, family: Family) -> Iterator["Counter"]:
    """Offloading changes only which weights are held, so it is left to `Rehearsal`."""
    with FakeAccelerator() as accelerator:
        place(family, model.spec, DEVICE, LoadingSettings())
        yield Counter(accelerator, family)


class Counter:
    """Divides the accelerator's counts among pieces of work."""

    def __init__(self, accelerator: FakeAccelerator, family: Family) -> None:
        self.accelerator = accelerator
        self._block_starts: list[int] = []
        self._vae_peak = 0
        for transformer in family.transformers.values():
            for module in transformer.modules():
                if type(module).__name__ in family.block_classes:
                    module.register_forward_pre_hook(self._note_block)
            adapted = [m for m in transformer.modules() if hasattr(m, "lora_A")][:1]
            transformer.forward = self._once_per_shape(transformer.forward, adapted)
        vae = family.pipeline.vae
        vae.encode, vae.decode = self._counted_as_vae(vae.encode), self._counted_as_vae(vae.decode)
        vae.decoder.forward = self._once_per_tile(vae.decoder.forward)

    @contextmanager
    def work(self) -> Iterator[Work]:
        """Count the work in this context. The yielded object is filled in when the context ends."""
        accelerator, work = self.accelerator, Work()
        start = accelerator.peak_bytes = self._vae_peak = accelerator.live_bytes
        self._block_starts = [accelerator.flops]
        yield work
        work.flops = np.diff(np.array([*self._block_starts, accelerator.flops], float))
        work.peak_bytes = accelerator.peak_bytes - start
        work.vae_peak_bytes = self._vae_peak - start

    def _note_block(self, *_: object) -> None:
        self._block_starts.append(self.accelerator.flops)

    def _counted_as_vae(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            accelerator = self.accelerator
            outside, accelerator.peak_bytes = accelerator.peak_bytes, accelerator.live_bytes
            try:
                return call(*args, **kwargs)
            finally:
                self._vae_peak = max(self._vae_peak, accelerator.peak_bytes)
                accelerator.peak_bytes = outside

        return counted

    def _once_per_tile(self, decode: Callable[..., Any]) -> Callable[..., Any]:
        """A decoder that takes more than the tile may carry a cache from one call to the next."""
        remembered = self._once_per_shape(decode, adapted=[])

        def counted(tile: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return decode(tile, *args, **kwargs) if args or kwargs else remembered(tile)

        return counted

    def _once_per_shape(
        self, forward: Callable[..., Any], adapted: Sequence[Any]
    ) -> Callable[..., Any]:
        """Memoise passes without gradients, because passes of one shape have the same cost."""
        accelerator = self.accelerator
        seen: dict[Any, tuple[Any, list[int], int, int]] = {}

        @wraps(forward)  # a pipeline may choose its arguments by the signature
        def counted(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                return forward(*args, **kwargs)
            key = signature((args, kwargs, [layer.disable_adapters for layer in adapted]))
            start, held, blocks = accelerator.flops, accelerator.live_bytes, len(self._block_starts)
            if key in seen:
                layout, starts, flops, extra = seen[key]
                self._block_starts += [start + offset for offset in starts]
                accelerator.flops += flops
                accelerator.peak_bytes = max(accelerator.peak_bytes, held + extra)
                return from_layout(layout)

            outside, accelerator.peak_bytes = accelerator.peak_bytes, held
            output = forward(*args, **kwargs)
            starts = [flops - start for flops in self._block_starts[blocks:]]
            extra = accelerator.peak_bytes - held
            seen[key] = layout_of(output), starts, accelerator.flops - start, extra
            accelerator.peak_bytes = max(outside, accelerator.peak_bytes)
            return output

        return counted
