"""The model that a recipe trains: its weights, its adapter, and the objective that moves it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import InputError
from labinstruct.models.base import Family
from labinstruct.models.host_memory import share_converted_weights, turn_to_load
from labinstruct.models.loading import load_family, precision
from labinstruct.models.lora import Lora
from labinstruct.models.placement import place
from labinstruct.models.speed import store_in_float8
from labinstruct.seeds import derive_seed
from labinstruct.train.config import Recipe
from labinstruct.train.objectives.base import Objective, default_velocity_tolerance
from labinstruct.train.objectives.loading import objective_class, settings_of
from labinstruct.train.plan import Plan


@dataclass(frozen=True)
class Policy:
    family: Family
    lora: Lora
    objective: Objective[Any]

    @classmethod
    def load(cls, plan: Plan, world: TorchWorld) -> Self:
        recipe, model, device = plan.recipe, plan.model, world.device
        world.enable_sharding(recipe.model.shard)
        if world.is_sharded:  # a launcher may ask for sharding too
            recipe.model.require_shardable()
        with turn_to_load():
            family = load_family(model, device, recipe.model.dtype, plan.loading)
            lora = add_adapter(family, recipe)
            if recipe.lora.init:
                lora.start_from(Path(recipe.lora.init), model.renames_loras)
            for transformer in family.transformers.values():
                world.shard(transformer, family.block_classes)
            share_converted_weights(family, model, device, recipe.model)
            place(family, model.spec, device, recipe.model)
        world.barrier()
        return cls(family, lora, objective_of(recipe, lora, device))


def add_adapter(family: Family, recipe: Recipe) -> Lora:
    settings, seed = recipe.lora, derive_seed(recipe.seed, "lora")
    lora = Lora(family, settings.rank, settings.alpha, seed, settings.target_modules)
    store_in_float8(family, recipe.model)
    if recipe.model.gradient_checkpointing:
        for transformer in family.transformers.values():
            transformer.enable_gradient_checkpointing()
    return lora


def objective_of(recipe: Recipe, lora: Lora, device: torch.device) -> Objective[Any]:
    tolerance = recipe.train.velocity_tolerance or default_velocity_tolerance(
        precision(recipe.model.dtype, device), recipe.rollout.guidance or 1
    )
    name = recipe.train.objective
    objective = objective_class(name)(settings_of(recipe), recipe.rollout, lora, tolerance)
    if not isinstance(getattr(objective, "state", None), dict):
        raise InputError(f"{name} must set self.state to a dict of tensors, which may be empty.")
    return objective
