"""A trainable LoRA adapter on a family's transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import load_file

from labinstruct.errors import InputError
from labinstruct.models.adapter_files import adapter_file, adapter_files
from labinstruct.models.family import Family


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
    def off(self) -> Iterator[None]:
        """The base model, without gradients."""
        for transformer in self._family.transformers.values():
            transformer.disable_adapters()
        try:
            with torch.no_grad():
                yield
        finally:
            for transformer in self._family.transformers.values():
                transformer.enable_adapters()

    def save(self, folder: Path) -> None:
        self._family.save_adapter(folder)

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
