"""Compute a rehearsal's peak memory on each GPU, and find the settings that would lower it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from labinstruct.estimate.hardware import Hardware, shards_among
from labinstruct.estimate.rehearsal import Rehearsal, Work
from labinstruct.models.settings import LoadingSettings
from labinstruct.train.config import Recipe
from labinstruct.train.recipe_file import with_keys

GB = 1e9
# Kernel workspaces and fragmentation are not counted, so advice leaves this share of memory free.
HEADROOM = 0.1
MAX_GPUS_ADVISED = 64

Keys = dict[str, Any]


@dataclass(frozen=True)
class Memory:
    """The peak memory of each phase in GB, while the VAE is idle and while it runs."""

    outside_vae: Mapping[str, float]
    within_vae: Mapping[str, float]

    @classmethod
    def of_evaluation(
        cls, rehearsal: Rehearsal, loading: LoadingSettings, gpus: int, judge_bytes: float
    ) -> "Memory":
        shards = shards_among(gpus) if loading.shard else 1
        held = judge_bytes + rehearsal.weight_bytes(loading, shards)
        phases = {
            "loading": (judge_bytes + rehearsal.loading_bytes(loading, shards), [Work()]),
            "evaluation": (held, [*rehearsal.videos.values()]),
        }
        return cls._of(rehearsal, loading, phases)

    @classmethod
    def of_training(
        cls, rehearsal: Rehearsal, recipe: Recipe, gpus: int, judge_bytes: float
    ) -> "Memory":
        """`judge_bytes` is the memory that local judges take on the same GPU."""
        shards = shards_among(gpus) if recipe.model.shard else 1
        always = judge_bytes + rehearsal.weight_bytes(recipe.model, shards) + rehearsal.state_bytes
        groups = rehearsal.groups.values()
        per_gpu = math.ceil(recipe.rollout.tasks_per_step / gpus)
        in_a_step = always + per_gpu * max(group.held_bytes for group in groups)
        phases = {
            "loading": (judge_bytes + rehearsal.loading_bytes(recipe.model, shards), [Work()]),
            "rollouts": (in_a_step, [work for g in groups for work in (g.encoding, g.sampling)]),
            "updates": (in_a_step, [rehearsal.optimizer_step, *(g.update for g in groups)]),
            "decoding": (in_a_step, [group.decoding for group in groups]),
            "evaluation": (always, [*rehearsal.videos.values(), *rehearsal.final_videos.values()]),
        }
        return cls._of(rehearsal, recipe.model, phases)

    @classmethod
    def _of(
        cls,
        rehearsal: Rehearsal,
        loading: LoadingSettings,
        phases: Mapping[str, tuple[float, list[Work]]],
    ) -> "Memory":
        vae = rehearsal.offloaded_vae_bytes(loading)
        outside, within = {}, {}
        for phase, (held, works) in phases.items():
            outside[phase] = (held + max(work.peak_bytes for work in works)) / GB
            if vae_peak := max(work.vae_peak_bytes for work in works):
                within[phase] = (held + vae + vae_peak) / GB
        return cls(outside, within)

    @property
    def by_phase(self) -> dict[str, float]:
        return {p: max(gb, self.within_vae.get(p, 0)) for p, gb in self.outside_vae.items()}

    @property
    def peak_gb(self) -> float:
        return max(self.by_phase.values())


@dataclass(frozen=True)
class Remedy:
    keys: Keys
    gpus: int
    peak_gb: float


def training_remedy(
    rehearsal: Rehearsal,
    recipe: Recipe,
    hardware: Hardware,
    judge_bytes: float,
    rehearse: Callable[[Recipe], Rehearsal],
) -> Remedy | None:
    """Find a change that makes the run fit, with the fewest extra GPUs and then the fewest keys."""
    weight_savers = _unset(recipe, {"model.offload": "encoders"})
    if not recipe.model.float8_weights:  # which cannot be sharded
        weight_savers |= _unset(recipe, {"model.shard": True})
    smallest = Memory.of_training(
        rehearsal, with_keys(recipe, weight_savers), hardware.gpus, judge_bytes
    )
    # These change the passes themselves, so they need another rehearsal, and are tried together.
    savers = _unset(recipe, _activation_savers(smallest, recipe, hardware))
    choices = [(rehearsal, keys) for keys in _subsets(weight_savers)]
    if savers:
        saving = rehearse(with_keys(recipe, savers))
        choices += [(saving, savers | keys) for keys in _subsets(weight_savers)]

    def options(gpus: int) -> Iterator[Remedy]:
        for rehearsed, keys in choices:
            memory = Memory.of_training(rehearsed, with_keys(recipe, keys), gpus, judge_bytes)
            yield Remedy(keys, gpus, memory.peak_gb)

    if remedy := _first_that_fits(options(hardware.gpus), hardware):
        return remedy
    more = range(hardware.gpus + 1, MAX_GPUS_ADVISED + 1)
    return _first_that_fits((option for gpus in more for option in options(gpus)), hardware)


def evaluation_remedy(
    rehearsal: Rehearsal,
    loading: LoadingSettings,
    hardware: Hardware,
    judge_bytes: float,
    rehearse: Callable[[LoadingSettings], Rehearsal],
) -> Remedy | None:
    savers: list[Keys] = [{}, {"offload": "encoders"}]
    if not loading.float8_weights:
        savers.append({"offload": "encoders", "shard": True})
    if not loading.compile and not loading.shard:  # such a transformer cannot be offloaded
        savers.append({"offload": "all"})

    def options(rehearsal: Rehearsal, keys: Keys) -> Iterator[Remedy]:
        for saver in savers:
            changed = loading.model_copy(update=keys | saver)
            memory = Memory.of_evaluation(rehearsal, changed, hardware.gpus, judge_bytes)
            yield Remedy(keys | saver, hardware.gpus, memory.peak_gb)

    if remedy := _first_that_fits(options(rehearsal, {}), hardware):
        return remedy
    tiling = {"vae_tiling": True}
    tiled = rehearse(loading.model_copy(update=tiling))
    return _first_that_fits(options(tiled, tiling), hardware)


def _activation_savers(memory: Memory, recipe: Recipe, hardware: Hardware) -> Keys:
    """Return the settings that would lower the activations of a phase that does not fit."""
    limit = hardware.gpu_memory * (1 - HEADROOM)
    over = {phase for phase, gb in memory.by_phase.items() if gb > limit}
    keys: Keys = {}
    if over and recipe.model.dtype == "float32":
        keys["model.dtype"] = "bfloat16"
    if "updates" in over:
        keys["model.gradient_checkpointing"] = True
    if over - {"evaluation"}:
        keys["rollout.batch_size"] = 1
    if memory.within_vae["evaluation"] > max(limit, memory.outside_vae["evaluation"]):
        keys["model.vae_tiling"] = True
    return keys


def _first_that_fits(options: Iterable[Remedy], hardware: Hardware) -> Remedy | None:
    """Return the first option that fits with headroom, or else the first that fits at all."""
    tight = None
    for option in options:
        if option.peak_gb <= hardware.gpu_memory * (1 - HEADROOM):
            return option
        if tight is None and option.peak_gb <= hardware.gpu_memory:
            tight = option
    return tight


def _unset(recipe: Recipe, keys: Keys) -> Keys:
    return {key: value for key, value in keys.items() if with_keys(recipe, {key: value}) != recipe}


def _subsets(keys: Keys) -> list[Keys]:
    sizes = range(len(keys) + 1)
    return [dict(some) for size in sizes for some in combinations(keys.items(), size)]
