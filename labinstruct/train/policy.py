"""The model that a recipe trains: its weights, its adapter, and the objective that moves it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from labinstruct.models.family import Family
from labinstruct.models.lora import Lora
from labinstruct.models.noise import NOISES
from labinstruct.models.placement import place
from labinstruct.models.sampler import Sampler
from labinstruct.models.stock import load_family
from labinstruct.seeds import derive_seed
from labinstruct.train.grpo import Grpo
from labinstruct.train.nft import Nft
from labinstruct.train.objective import Objective
from labinstruct.train.plan import Plan
from labinstruct.train.ranks import Ranks
from labinstruct.train.recipe import Recipe


@dataclass(frozen=True)
class Policy:
    family: Family
    lora: Lora
    objective: Objective

    @classmethod
    def load(cls, plan: Plan, ranks: Ranks) -> Self:
        recipe = plan.recipe
        family = load_family(plan.model, ranks.device, recipe.model.dtype, recipe.model)
        lora = Lora(family, recipe.lora.rank, recipe.lora.alpha, derive_seed(recipe.seed, "lora"))
        if recipe.lora.init:
            lora.start_from(Path(recipe.lora.init))
        for transformer in family.transformers.values():
            if recipe.model.gradient_checkpointing:
                transformer.enable_gradient_checkpointing()
            if ranks.shards(recipe.model.shard):
                ranks.shard(transformer, family.block_classes)
        place(family, plan.model.traits, ranks.device, recipe.model)
        return cls(family, lora, _objective(recipe, lora))


def _objective(recipe: Recipe, lora: Lora) -> Objective:
    rollout = recipe.rollout
    if recipe.train.objective == "nft":
        return Nft(recipe.nft, lora, rollout.window, rollout.batch_size)
    noisy_step = NOISES[rollout.noise](rollout.noise_level)
    return Grpo(recipe.grpo, lora, Sampler(rollout.window, noisy_step, rollout.batch_size))
