"""A trainable LoRA adapter on a family's transformers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders.lora_base import LoraBaseMixin
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file

from labinstruct.errors import InputError
from labinstruct.models.adapter_files import WEIGHTS, adapter_file, adapter_files
from labinstruct.models.base import Family


class Lora:
    def __init__(self, family: Family, rank: int, alpha: float, seed: int) -> None:
        self._family = family
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=family.lora_targets)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            for transformer in family.transformers.values():
                transformer.requires_grad_(False)
                transformer.add_adapter(config)
        self.weights: dict[str, torch.nn.Parameter] = {
            f"{owner}.{name}".replace(".default.", "."): weight
            for owner, transformer in family.transformers.items()
            for name, weight in transformer.named_parameters()
            if weight.requires_grad
        }
        # In bf16, most of a small update would be rounded away.
        for weight in self.weights.values():
            weight.data = weight.data.float()

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """The base model, without gradients."""
        for transformer in self._family.transformers.values():
            transformer.disable_adapters()
        try:
            with torch.no_grad():
                yield
        finally:
            for transformer in self._family.transformers.values():
                transformer.enable_adapters()

    @contextmanager
    def replaced_by(self, others: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """The model with other weights in this adapter, without gradients."""
        own = {name: weight.data for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            weight.data = others[name]
        try:
            with torch.no_grad():
                yield
        finally:
            for name, weight in self.weights.items():
                weight.data = own[name]

    def save(self, folder: Path) -> None:
        for owner, transformer in self._family.transformers.items():
            weights = get_peft_model_state_dict(transformer)
            config = transformer.peft_config["default"].to_dict()
            LoraBaseMixin.write_lora_layers(
                _prefixed(weights),
                adapter_file(folder, owner).parent,
                is_main_process=True,
                weight_name=WEIGHTS,
                save_function=None,
                safe_serialization=True,
                lora_adapter_metadata=_prefixed(config),  # or a loader takes alpha to be the rank
            )

    @torch.no_grad()
    def start_from(self, folder: Path) -> None:
        owners = {adapter_file(folder, owner): owner for owner in self._family.transformers}
        if set(adapter_files(folder)) != set(owners):
            raise InputError(f"{folder} must hold one adapter for each of this model's experts.")
        for file, owner in owners.items():
            for key, saved in load_file(file).items():
                weight = self.weights.get(f"{owner}.{key.removeprefix('transformer.')}")
                if weight is None or weight.shape != saved.shape:
                    raise InputError(f"{file}: {key} does not fit. Is it for another model?")
                weight.copy_(saved)


def load_adapter(family: Family, folder: Path) -> None:
    """With the stock loader, for generating."""
    for owner, transformer in family.transformers.items():
        file = adapter_file(folder, owner)
        if not file.exists():
            raise InputError(f"{file} is missing: this model needs an adapter for each expert.")
        transformer.load_lora_adapter(str(file.parent), weight_name=WEIGHTS, adapter_name="default")
        # The stock loader only warns of weights that it drops, even if it drops them all.
        has_adapter = getattr(transformer, "peft_config", None)
        loaded = get_peft_model_state_dict(transformer) if has_adapter else {}
        if dropped := load_file(file).keys() - _prefixed(loaded).keys():
            raise InputError(f"{len(dropped)} weights fit nowhere, such as {min(dropped)}.")


def _prefixed(table: dict[str, Any]) -> dict[str, Any]:
    """The keys that diffusers' loaders expect, of a second expert too."""
    return {f"transformer.{key}": value for key, value in table.items()}
