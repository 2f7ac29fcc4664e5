"""A rehearsal runs the real code on a model without weights, and counts FLOPs and memory."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from accelerate import init_empty_weights

from labinstruct.data.task import Level, Task
from labinstruct.distributed.sharding import weights_to_shard
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.estimate.accelerator import DEVICE, CopiedToHost, FakeAccelerator
from labinstruct.estimate.layouts import from_layout, layout_of, map_tensors, signature
from labinstruct.estimate.schedule import GroupPieces, Piece
from labinstruct.models.base import Family, Flow
from labinstruct.models.loading import precision
from labinstruct.models.lora import Lora
from labinstruct.models.placement import networks, offloaded, place
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationParams, LoadingSettings
from labinstruct.models.speed import store_in_float8
from labinstruct.models.weightless import load_weightless, weight_bytes
from labinstruct.train.config import Recipe, RolloutSettings
from labinstruct.train.objectives.base import Example, Objective, Pooling
from labinstruct.train.policy import add_adapter, objective_of
from labinstruct.train.update import Updater

logger = logging.getLogger(__name__)

# While a sharded block runs, a GPU holds its weights, its all-gather buffer and the next block's.
GATHERED_BLOCKS = 3
# While a block is sharded, a GPU holds all of it, beside the shards so far.
BLOCKS_IN_LOADING = 1

ParamsByLevel = Mapping[Level, tuple[Task, GenerationParams]]


@dataclass
class Work:
    flops: float = 0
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
    pieces: GroupPieces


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

    def loading_bytes(self, loading: LoadingSettings, shards: int) -> float:
        """Return the most that a GPU holds while the model is sharded and placed."""
        return self.weight_bytes(loading, shards, BLOCKS_IN_LOADING)

    def weight_bytes(
        self, loading: LoadingSettings, shards: int, whole_blocks: int = GATHERED_BLOCKS
    ) -> float:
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
        return resident - sum(blocks) * (1 - 1 / shards) + whole_blocks * max(blocks)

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

        rehearse = _reference if recipe.is_supervised else _group
        groups = {}
        for level, (task, params) in rollouts.items():
            logger.info(f"Rehearsing a training step at {params.dimensions}.")
            groups[level] = rehearse(counter, family, lora, objective, recipe.rollout, task, params)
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
    logger.info(f"Rehearsing an evaluation video at {params.dimensions}.")
    with counter.work() as work, suppress(CopiedToHost):
        family.generate(task, params, seed=0)
    return work


def _group(
    counter: "Counter",
    family: Family,
    lora: Lora,
    objective: Any,
    rollout: RolloutSettings,
    task: Task,
    params: GenerationParams,
) -> GroupWork:
    """The whole group is sampled. Only one batch is decoded, and one of each kind is trained on."""
    accelerator, size = counter.accelerator, rollout.group_size
    with counter.work() as encoding:
        flow = family.flow(task, params, family.encode(task, params))
    held_before, trajectories, batch_flops = accelerator.live_bytes, [], []
    with counter.work() as sampling:
        flops_before = accelerator.flops
        started = objective.start_group(flow, 0, range(size))
        start = Piece(accelerator.flops - flops_before)
        for batch in started:
            flops_before = accelerator.flops
            trajectories.append(objective.sample(flow, batch))
            batch_flops.append(accelerator.flops - flops_before)
    held_bytes = accelerator.live_bytes - held_before

    with counter.work() as decoding, suppress(CopiedToHost):
        flow.decode(trajectories[0].latents)
    sizes = [len(trajectory.members) for trajectory in trajectories]
    per_video = decoding.flops / sizes[0]
    decoding.flops = per_video * size
    batches = [Piece(f + per_video * n, n, n) for f, n in zip(batch_flops, sizes, strict=True)]

    examples = [example for trajectory in trajectories for example in trajectory.examples]
    update, parts = _update(counter, lora, objective, flow, examples)
    if rollout.window_draws:  # the updates take the window's steps in turn
        update.flops *= rollout.steps_per_update / rollout.window_size
        drawn = rollout.window[-rollout.steps_per_update :]
        parts = [part for part, e in zip(parts, examples, strict=True) if e.step in drawn]
    pieces = GroupPieces(start, batches, parts)
    return GroupWork(encoding, sampling, decoding, update, held_bytes, pieces)


def _reference(
    counter: "Counter",
    family: Any,
    lora: Lora,
    objective: Any,
    rollout: RolloutSettings,
    task: Task,
    params: GenerationParams,
) -> GroupWork:
    """Supervised training encodes a clip, and samples and decodes nothing."""
    with counter.work() as encoding:
        flow = family.flow(task, params, family.encode(task, params))
        video = torch.empty(1, 3, params.frames, params.height, params.width, device=DEVICE)
        x_0 = family.encode_video(flow, video)
        del video
    held_before = counter.accelerator.live_bytes
    examples = objective.examples(flow, x_0, 0, 0)
    held_bytes = counter.accelerator.live_bytes - held_before
    update, parts = _update(counter, lora, objective, flow, examples)
    return GroupWork(encoding, Work(), Work(), update, held_bytes, GroupPieces(Piece(0), [], parts))


def _update(
    counter: "Counter", lora: Lora, objective: Objective[Any], flow: Flow, examples: list[Example]
) -> tuple[Work, list[Piece]]:
    """Every step's passes cost the same, so one example of each size is trained on."""

    def size(example: Example) -> tuple[int, int]:
        return example.batch_size, len(example.members)

    by_size = {size(example): example for example in examples}
    works = {key: _train_on(counter, lora, objective, flow, e) for key, e in by_size.items()}
    parts = [Piece(works[size(e)].flops, e.batch_size, e.passes) for e in examples]
    peak = max(work.peak_bytes for work in works.values())
    return Work(sum(part.duration for part in parts), peak), parts


def _train_on(
    counter: "Counter", lora: Lora, objective: Objective[Any], flow: Flow, example: Example
) -> Work:
    with counter.work() as work:
        _add_gradients(lora)
        advantages = torch.ones(len(example.members), device=DEVICE)
        if isinstance(objective, Pooling):
            example = objective.pooled(example, objective.contribution(example, advantages))
        for loss in objective.losses(flow, example, advantages, on_policy=False):
            loss.values.sum().backward()
    for weight in lora.weights.values():
        weight.grad = None
    return work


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
        self._vae_peak = 0
        for transformer in family.transformers.values():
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
        flops_before = accelerator.flops
        yield work
        work.flops = accelerator.flops - flops_before
        work.peak_bytes = accelerator.peak_bytes - start
        work.vae_peak_bytes = self._vae_peak - start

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
        seen: dict[Any, tuple[Any, int, int]] = {}

        @wraps(forward)  # a pipeline may choose its arguments by the signature
        def counted(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                return forward(*args, **kwargs)
            key = signature((args, kwargs, [layer.disable_adapters for layer in adapted]))
            start, held = accelerator.flops, accelerator.live_bytes
            if key in seen:
                layout, flops, extra = seen[key]
                accelerator.flops += flops
                accelerator.peak_bytes = max(accelerator.peak_bytes, held + extra)
                # A small tensor has real values, which must not be left unset.
                return map_tensors(torch.Tensor.zero_, from_layout(layout))

            outside, accelerator.peak_bytes = accelerator.peak_bytes, held
            output = forward(*args, **kwargs)
            extra = accelerator.peak_bytes - held
            seen[key] = layout_of(output), accelerator.flops - start, extra
            accelerator.peak_bytes = max(outside, accelerator.peak_bytes)
            return output

        return counted
