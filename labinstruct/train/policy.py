"""The model that a recipe trains: its weights, its adapter, and the objective that moves it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.models.base import Family
from labinstruct.models.host_memory import share_converted_weights, turn_to_load
from labinstruct.models.loading import load_family, precision
from labinstruct.models.lora import Lora
from labinstruct.models.noise import NOISES
from labinstruct.models.placement import place
from labinstruct.models.sampler import Sampler
from labinstruct.seeds import derive_seed
from labinstruct.train.config import Recipe
from labinstruct.train.grpo import Grpo
from labinstruct.train.nft import Nft
from labinstruct.train.objective import Objective
from labinstruct.train.plan import Plan
from labinstruct.train.replay import default_tolerance


@dataclass(frozen=True)
class Policy:
    family: Family
    lora: Lora
    objective: Objective

    @classmethod
    def load(cls, plan: Plan, world: TorchWorld) -> Self:
        recipe, model, device = plan.recipe, plan.model, world.device
        mesh = world.mesh() if world.shards(recipe.model.shard) else None
        with turn_to_load():
            family = load_family(model, device, recipe.model.dtype, recipe.model)
            lora = add_adapter(family, recipe)
            if recipe.lora.init:
                lora.start_from(Path(recipe.lora.init))
            if mesh:
                for transformer in family.transformers.values():
                    world.shard(transformer, family.block_classes, mesh)
            share_converted_weights(family, model, device, recipe.model)
            place(family, model.spec, device, recipe.model)
        world.barrier()
        return cls(family, lora, objective_of(recipe, lora, device))


def add_adapter(family: Family, recipe: Recipe) -> Lora:
    lora = Lora(family, recipe.lora.rank, recipe.lora.alpha, derive_seed(recipe.seed, "lora"))
    if recipe.model.gradient_checkpointing:
        for transformer in family.transformers.values():
            transformer.enable_gradient_checkpointing()
    return lora


def objective_of(recipe: Recipe, lora: Lora, device: torch.device) -> Objective:
    rollout = recipe.rollout
    tolerance = recipe.train.velocity_tolerance or default_tolerance(
        precision(recipe.model.dtype, device), rollout.guidance or 1
    )
    if recipe.train.objective == "nft":
        return Nft(recipe.nft, lora, rollout.window, rollout.batch_size, tolerance)
    noisy_step = NOISES[rollout.noise](rollout.noise_level)
    sampler = Sampler(rollout.window, noisy_step, rollout.batch_size)
    return Grpo(recipe.grpo, lora, sampler, tolerance)
