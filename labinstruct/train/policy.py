"""The model that a recipe trains: its weights, its adapter, and the objective that moves it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from labinstruct.models.family import Family
from labinstruct.models.lora import Lora
from labinstruct.models.stock import load_family
from labinstruct.seeds import derive_seed
from labinstruct.train.grpo import Grpo
from labinstruct.train.objective import Objective
from labinstruct.train.plan import Plan


@dataclass(frozen=True)
class Policy:
    family: Family
    lora: Lora
    objective: Objective

    @classmethod
    def load(cls, plan: Plan, device: torch.device) -> Self:
        recipe = plan.recipe
        family = load_family(plan.model, device, recipe.model.dtype, recipe.model)
        lora = Lora(family, recipe.lora.rank, recipe.lora.alpha, derive_seed(recipe.seed, "lora"))
        if recipe.lora.init:
            lora.start_from(Path(recipe.lora.init))
        if recipe.model.gradient_checkpointing:
            for transformer in family.transformers.values():
                transformer.enable_gradient_checkpointing()
        objective = Grpo(recipe.grpo, lora, recipe.rollout.window, recipe.rollout.noise_level)
        return cls(family, lora, objective)
