"""A trainable LoRA adapter on a family's transformers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders.lora_base import LoraBaseMixin
from peft import LoraConfig, get_peft_model_state_dict
from peft.tuners.lora import Linear as LoraLinear

from labinstruct.errors import InputError
from labinstruct.models.adapter_files import WEIGHTS, adapter_file
from labinstruct.models.base import Family
from labinstruct.models.saved_lora import saved_loras

MAX_LAYERS_SHOWN = 16


class CastingLinear(torch.nn.Linear):
    """One of an adapter's matrices. Its float32 weight is cast to the input's dtype at each use.

    Autocast would do the same, but it caches the cast weight, and so would miss a swap of the
    adapter. Around a whole pass, it would also reach the layers that a model keeps in float32.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(input, self.weight.to(input.dtype))


def compute_in_base_precision(transformer: torch.nn.Module) -> None:
    """Make each adapter compute in the dtype of the layer that it adapts."""
    for layer in transformer.modules():
        if isinstance(layer, LoraLinear):
            layer.cast_input_dtype_enabled = False  # peft would cast the input to float32
            for matrix in (layer.lora_A["default"], layer.lora_B["default"]):
                matrix.__class__ = CastingLinear


class Lora:
    def __init__(
        self,
        family: Family,
        rank: int,
        alpha: float,
        seed: int,
        targets: Sequence[str] | None = None,
    ) -> None:
        """Freeze the transformers and add an adapter to each.

        `targets` replaces the family's default layers. Each is a suffix of a module's name, such
        as "attn1.to_q", or a regular expression for its whole name.
        """
        self._family = family
        config = LoraConfig(
            r=rank, lora_alpha=alpha, target_modules=target_pattern(family, targets)
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            for transformer in family.transformers.values():
                transformer.requires_grad_(False)
                transformer.add_adapter(config)
                compute_in_base_precision(transformer)
        self.weights: dict[str, torch.nn.Parameter] = {
            f"{owner}.{name}".replace(".default.", "."): weight
            for owner, transformer in family.transformers.items()
            for name, weight in transformer.named_parameters()
            if weight.requires_grad
        }
        # These are the master weights. In bf16, most of a small update would be rounded away.
        for weight in self.weights.values():
            weight.data = weight.data.float()

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Run the base model, without gradients, inside this context."""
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
        """Run the model with other adapter weights, without gradients, inside this context."""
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
                lora_adapter_metadata=_prefixed(config),  # without it, loaders assume alpha = rank
            )

    @torch.no_grad()
    def start_from(self, adapter: Path, renames: bool = True) -> None:
        for owner, lora in saved_loras(self._family, adapter, renames):
            for key, saved in lora.tensors.items():
                weight = self.weights.get(f"{owner}.{key}")
                if weight is None or weight.shape != saved.shape:
                    raise InputError(
                        f"{lora.file}: {key} does not fit. Check that this adapter is a plain "
                        "LoRA of the same model, with the same lora.target_modules."
                    )
                weight.copy_(saved)


def target_pattern(family: Family, targets: Sequence[str] | None) -> str:
    """Return the regular expression for peft, or refuse a target that matches no layer."""
    layers = [
        name
        for transformer in family.transformers.values()
        for name, module in transformer.named_modules()
        if isinstance(module, torch.nn.Linear)
    ]
    if targets is None:
        if not any(re.fullmatch(family.lora_targets, name) for name in layers):
            problem = f"The family's lora_targets, {family.lora_targets!r}, matches no linear layer"
            raise _no_match(problem, layers)
        return family.lora_targets
    if not targets:
        raise _no_match("lora.target_modules is empty, so it matches no linear layer", layers)

    matched: set[str] = set()
    for target in targets:
        if not (names := _layers_matching(target, layers)):
            problem = f"lora.target_modules has {target!r}, which matches no linear layer"
            raise _no_match(problem, layers)
        matched.update(names)
    # peft takes either suffixes or one expression. Exact names mean the same to every loader.
    return "|".join(map(re.escape, sorted(matched)))


def _layers_matching(target: str, layers: Sequence[str]) -> list[str]:
    try:
        pattern = re.compile(target)
    except re.error as error:
        problem = f"lora.target_modules has {target!r}, an invalid regular expression ({error})"
        raise _no_match(problem, layers) from None
    return [name for name in layers if name.endswith(f".{target}") or pattern.fullmatch(name)]


def _no_match(problem: str, layers: Sequence[str]) -> InputError:
    # The first block stands for all of them.
    examples = dict.fromkeys(re.sub(r"\.\d+\.", ".0.", name, count=1) for name in layers)
    in_blocks_first = sorted(examples, key=lambda name: ".0." not in name)
    return InputError(
        f"{problem}. Give a suffix of a layer's name, or a regular expression for its whole name. "
        f"The model has layers such as {', '.join(in_blocks_first[:MAX_LAYERS_SHOWN])}."
    )


def _prefixed(table: dict[str, Any]) -> dict[str, Any]:
    """Add the prefix that the loaders of diffusers expect, also for a second expert."""
    return {f"transformer.{key}": value for key, value in table.items()}
