"""A rehearsal runs the real code on a model without weights, and counts FLOPs and memory."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from accelerate import init_empty_weights

from labinstruct.data.task import Task
from labinstruct.distributed.sharding import weights_to_shard
from labinstruct.distributed.torch_world import TorchWorld, copied_to
from labinstruct.estimate.accelerator import DEVICE, CopiedToHost, FakeAccelerator, Work
from labinstruct.estimate.layouts import from_layout, layout_of, map_tensors, signature
from labinstruct.estimate.schedule import GroupPieces, Piece
from labinstruct.estimate.weightless import load_weightless, weight_bytes
from labinstruct.models.base import Family, Flow
from labinstruct.models.loading import precision
from labinstruct.models.lora import Lora
from labinstruct.models.placement import networks, offloaded, place
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationParams, LoadingSettings
from labinstruct.models.speed import store_in_float8
from labinstruct.train.config import Recipe
from labinstruct.train.objectives.base import Example, Pooling
from labinstruct.train.objectives.sampling import denoise, sample_noise, seeded
from labinstruct.train.policy import add_adapter, objective_of
from labinstruct.train.update import Updater

logger = logging.getLogger(__name__)


@contextmanager
def rehearsing_evaluation(
    model: Model, loading: LoadingSettings, lora_rank: int | None
) -> Iterator["Rehearsal"]:
    family = load_weightless(model, DEVICE, loading.dtype, loading)
    if lora_rank:
        with init_empty_weights():
            lora = Lora(family, lora_rank, lora_rank, seed=0)
        for weight in lora.weights.values():  # the loader of diffusers rounds them too
            weight.data = weight.data.to(precision(loading.dtype, DEVICE))
    store_in_float8(family, loading)
    with FakeAccelerator() as accelerator:
        yield Rehearsal(accelerator, model, family, loading)


@contextmanager
def rehearsing_training(model: Model, recipe: Recipe) -> Iterator[tuple["Rehearsal", "Step"]]:
    family = load_weightless(model, DEVICE, recipe.model.dtype, recipe.model)
    with init_empty_weights():
        lora = add_adapter(family, recipe)
    with FakeAccelerator() as accelerator:
        rehearsal = Rehearsal(accelerator, model, family, recipe.model)
        yield rehearsal, Step(accelerator, family, lora, recipe)


class Rehearsal:
    """A model on the fake accelerator. Offloading and sharding only change the bytes counted."""

    def __init__(
        self, accelerator: FakeAccelerator, model: Model, family: Family, loading: LoadingSettings
    ) -> None:
        self.model, self.family, self.loading = model, family, loading
        self._accelerator = accelerator
        self._offloaded = offloaded(family, model.spec, loading)
        place(family, model.spec, DEVICE, LoadingSettings())
        for transformer in family.transformers.values():
            adapted = [m for m in transformer.modules() if hasattr(m, "lora_A")][:1]
            transformer.forward = self._once_per_shape(transformer.forward, adapted)
        vae = family.pipeline.vae
        vae.decoder.forward = self._once_per_tile(vae.decoder.forward)
        if "vae" in self._offloaded:
            on_the_gpu = accelerator.holding(weight_bytes(vae))
            vae.encode, vae.decode = on_the_gpu(vae.encode), on_the_gpu(vae.decode)

    def video(self, task: Task, params: GenerationParams) -> Work:
        logger.info(f"Rehearsing an evaluation video at {params.dimensions}.")
        with self._accelerator.work() as work, suppress(CopiedToHost):
            self.family.generate(task, params, seed=0)
        return work

    def weight_bytes(self, shards: int, whole_blocks: int) -> float:
        """Return the size of the weights on each GPU. Sharded, it also holds `whole_blocks`."""
        parts = networks(self.family)
        resident = sum(weight_bytes(parts[name]) for name in parts.keys() - self._offloaded)
        if shards == 1:
            return resident
        blocks = [
            sum(weight.nbytes for weight in weights)
            for transformer in self.family.transformers.values()
            for weights in weights_to_shard(transformer, self.family.block_classes).values()
        ]
        return resident - sum(blocks) * (1 - 1 / shards) + whole_blocks * max(blocks)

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
        seen: dict[Any, tuple[Any, Work]] = {}

        @wraps(forward)  # a pipeline may choose its arguments by the signature
        def counted(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                return forward(*args, **kwargs)
            key = signature((args, kwargs, [layer.disable_adapters for layer in adapted]))
            if key in seen:
                layout, work = seen[key]
                self._accelerator.repeat(work)
                # A small tensor has real values, which must not be left unset.
                return map_tensors(torch.Tensor.zero_, from_layout(layout))
            with self._accelerator.work() as work:
                output = forward(*args, **kwargs)
            seen[key] = layout_of(output), work
            return output

        return counted


@dataclass(frozen=True)
class GroupWork:
    encoding: Work
    sampling: Work
    decoding: Work
    update: Work
    turn_bytes: int
    """The latents that are on the GPU beside the work of one turn."""
    host_bytes: int
    """The latents that wait on the host until the step ends."""
    pieces: GroupPieces


class Step:
    """Rehearses the parts of a training step."""

    def __init__(
        self, accelerator: FakeAccelerator, family: Any, lora: Lora, recipe: Recipe
    ) -> None:
        self._accelerator, self._family, self._lora = accelerator, family, lora
        self._recipe = recipe
        self._objective: Any = objective_of(recipe, lora, DEVICE)
        self._updater = Updater(lora, self._objective, recipe.train, TorchWorld(DEVICE))
        self._updater.apply_gradients()  # the first step allocates the optimiser's state
        self._updater.optimizer.zero_grad()
        self.state_bytes = accelerator.live_bytes
        """The memory of the optimiser's state and of the objective's."""

    def optimizer_step(self) -> Work:
        with self._with_gradients() as work:
            self._updater.apply_gradients()
        return work

    def group(self, task: Task, params: GenerationParams) -> GroupWork:
        logger.info(f"Rehearsing a training step at {params.dimensions}.")
        rehearse = self._reference_clip if self._recipe.is_supervised else self._rollouts
        return rehearse(task, params)

    def _rollouts(self, task: Task, params: GenerationParams) -> GroupWork:
        """The whole group is sampled, and only one batch is decoded."""
        accelerator, rollout = self._accelerator, self._recipe.rollout
        with accelerator.work() as encoding:
            flow = self._family.flow(task, params, self._family.encode(task, params))
        with accelerator.work() as start:
            batches = self._objective.start_group(flow, 0, range(rollout.group_size))
        trajectories, works = [], []
        for batch in batches:
            with accelerator.work() as work:
                trajectories.append(self._objective.sample(flow, batch))
            works.append(work)
        sampling = Work(
            sum(work.flops for work in (start, *works)),
            max(work.peak_bytes for work in (start, *works)),
        )

        with accelerator.work() as decoding, suppress(CopiedToHost):
            flow.decode(trajectories[0].latents)
        sizes = [len(trajectory.members) for trajectory in trajectories]
        per_video = decoding.flops / sizes[0]
        decoding.flops = per_video * rollout.group_size
        sampled = [Piece(w.flops + per_video * n, n, n) for w, n in zip(works, sizes, strict=True)]

        examples = [example for trajectory in trajectories for example in trajectory.examples]
        update, parts = self._update(flow, examples)
        if rollout.window_draws:  # the updates take the window's steps in turn
            update.flops *= rollout.steps_per_update / rollout.window_size
            drawn = rollout.window[-rollout.steps_per_update :]
            parts = [part for part, e in zip(parts, examples, strict=True) if e.step in drawn]
        with accelerator.work() as prefix:
            if rollout.segments_of(task) > 1:
                denoise(flow, sample_noise(flow, seeded([0])))
        segment = Piece(encoding.flops + prefix.flops + per_video)
        pieces = GroupPieces(Piece(start.flops), sampled, parts, segment)
        turn_bytes = max(self._size(batches), self._size((batches[0], trajectories[0])))
        host_bytes = self._size(batches) + self._size(examples)
        return GroupWork(encoding, sampling, decoding, update, turn_bytes, host_bytes, pieces)

    def _reference_clip(self, task: Task, params: GenerationParams) -> GroupWork:
        """Supervised training encodes a clip, and samples and decodes nothing."""
        with self._accelerator.work() as encoding:
            flow = self._family.flow(task, params, self._family.encode(task, params))
            video = torch.empty(1, 3, params.frames, params.height, params.width, device=DEVICE)
            x_0 = self._family.encode_video(flow, video)
            del video
        examples = self._objective.examples(flow, x_0, 0, 0)
        update, parts = self._update(flow, examples)
        pieces, size = GroupPieces(Piece(0), [], parts, Piece(0)), self._size(examples)
        return GroupWork(encoding, Work(), Work(), update, size, size, pieces)

    def _size(self, job: object) -> int:
        with self._accelerator.work() as copying:
            copied_to(job, DEVICE)
        return copying.peak_bytes

    def _update(self, flow: Flow, examples: list[Example]) -> tuple[Work, list[Piece]]:
        """Every step's passes cost the same, so one example of each size is trained on."""

        def size(example: Example) -> tuple[int, int]:
            return example.batch_size, len(example.members)

        by_size = {size(example): example for example in examples}
        works = {key: self._train_on(flow, example) for key, example in by_size.items()}
        parts = [Piece(works[size(e)].flops, e.batch_size, e.passes) for e in examples]
        peak = max(work.peak_bytes for work in works.values())
        return Work(sum(part.duration for part in parts), peak), parts

    def _train_on(self, flow: Flow, example: Example) -> Work:
        objective = self._objective
        with self._with_gradients() as work:
            advantages = torch.ones(len(example.members), device=DEVICE)
            if isinstance(objective, Pooling):
                example = objective.pooled(example, objective.contribution(example, advantages))
            for loss in objective.losses(flow, example, advantages, on_policy=False):
                loss.values.sum().backward()
        return work

    @contextmanager
    def _with_gradients(self) -> Iterator[Work]:
        """Count work during which the adapter holds the gradients of earlier examples."""
        with self._accelerator.work() as work:
            for weight in self._lora.weights.values():
                weight.grad = torch.zeros_like(weight)
            yield work
        self._updater.optimizer.zero_grad()
