"""Apply a saved LoRA to a model. Every tensor is applied or known to be harmless, or it is refused.

With `renames` false, a Wan LoRA is left to the converter of diffusers, which drops some tensors.
Only work that was begun in that way goes on with it.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers.utils import convert_unet_state_dict_to_peft, get_peft_kwargs
from peft import get_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from labinstruct.distributed.world import is_main_process
from labinstruct.errors import InputError
from labinstruct.liveness import note_progress, waiting
from labinstruct.models import wan_names
from labinstruct.models.adapter_files import adapter_files, read_adapter
from labinstruct.models.base import Family
from labinstruct.models.wan_names import ALPHA, DOWN, UP

logger = logging.getLogger(__name__)

MAX_REASON_LENGTH = 300
LOADING_ERRORS = (LookupError, OSError, RuntimeError, SafetensorError, TypeError, ValueError)
CPU = torch.device("cpu")


@dataclass(frozen=True)
class SavedLora:
    file: Path
    tensors: dict[str, Tensor]
    """A layer's two matrices have peft's names. A plain difference has its parameter's name."""
    is_renamed: bool
    stated: dict[str, Any]
    """The configuration in the file's header or beside it."""


def load_adapter(family: Family, adapter: Path, renames: bool = True) -> None:
    """Load a saved adapter for generation. Its matrices stay apart from the model's weights."""
    for owner, lora in saved_loras(family, adapter, renames):
        _load(family.transformers[owner], lora)


def merge_adapter(family: Family, adapter: Path, device: torch.device, renames: bool) -> None:
    """Add a saved adapter to the frozen weights. It then costs no pass any time or memory."""
    for owner, lora in saved_loras(family, adapter, renames):
        transformer = family.transformers[owner]
        if lora.is_renamed and not lora.stated:
            _add_to_weights(transformer, lora.file, lora.tensors, device)
        else:
            with waiting():
                _load(transformer, lora)
                transformer.fuse_lora(safe_fusing=True)
                transformer.unload_lora()
        transformer.requires_grad_(False)


def saved_loras(family: Family, adapter: Path, renames: bool) -> Iterator[tuple[str, SavedLora]]:
    """Yield each expert's name, with its part of the adapter."""
    files = adapter_files(adapter)
    if len(files) != len(family.transformers):
        raise InputError(
            f"{adapter} must hold one adapter for each expert of the model. It holds {len(files)}, "
            f"and the model has {len(family.transformers)}. Name the model that it was trained "
            'on, or a folder with two files that have "high" and "low" in their names.'
        )
    for (owner, transformer), file in zip(family.transformers.items(), files, strict=True):
        header = read_adapter(file)
        is_wan = any(kind.__name__ == wan_names.TRANSFORMER for kind in type(transformer).__mro__)
        names = wan_names.renamed(header.tensors) if renames and is_wan else {}
        if names:
            tensors = _renamed(file, names, transformer)
        else:
            tensors = _converted_by_diffusers(file, family, header.scaling.r is not None)
        for key in tensors:
            halves = {key.replace("lora_A.", "lora_B."), key.replace(UP, DOWN)}
            if missing := halves - tensors.keys():
                raise _does_not_fit(file, f"it lacks {min(missing)}")
        yield owner, SavedLora(file, tensors, bool(names), header.settings)


def _renamed(file: Path, names: dict[str, str | None], transformer: Any) -> dict[str, Tensor]:
    """Each alpha is multiplied into its layer's first matrix."""
    layers = dict(transformer.named_modules())
    tensors, skipped = {}, []
    for key, tensor in load_file(file).items():
        if (name := names[key]) is None or name in tensors:
            raise _does_not_fit(file, f"{key} is of an unknown kind, or is given twice")
        layer = name.removesuffix(f".{DOWN}").removesuffix(f".{UP}")
        if (layer if layer != name else name.rpartition(".")[0]) in layers:
            tensors[name] = tensor.float()
        elif wan_names.is_of_image_attention(name) and not transformer.config.image_dim:
            skipped.append(key)
        else:
            raise _does_not_fit(file, f"{key} matches no layer")
    for name in [name for name in tensors if name.endswith(f".{ALPHA}")]:
        alpha, down = tensors.pop(name), name.removesuffix(ALPHA) + DOWN
        if down in tensors:
            tensors[down] = tensors[down] * (alpha.item() / len(tensors[down]))
    if skipped and is_main_process():
        logger.info(
            f"{file.name}: {len(skipped)} tensors of Wan 2.1's image attention (k_img, v_img and "
            f"img_emb) are skipped, because this model has none. One is {min(skipped)}."
        )
    return tensors


def _converted_by_diffusers(file: Path, family: Family, has_config: bool) -> dict[str, Tensor]:
    try:
        weights = {k.removeprefix("base_model.model."): v for k, v in load_file(file).items()}
        if hasattr(family.pipeline, "lora_state_dict"):  # it knows ComfyUI's and kohya's names
            weights = family.pipeline.lora_state_dict(weights)
        if any(".lora.down." in key for key in weights):
            weights = convert_unet_state_dict_to_peft(weights)
    except LOADING_ERRORS as error:
        raise _does_not_fit(file, error) from None
    # peft writes names without a prefix, but always with a configuration.
    if not has_config and not any(key.startswith("transformer.") for key in weights):
        raise _does_not_fit(file, "diffusers knows no such names, and there is no peft config")
    return {key.removeprefix("transformer."): value for key, value in weights.items()}


def _load(transformer: Any, lora: SavedLora) -> None:
    weights = lora.tensors
    if lora.is_renamed:
        linear = (n for n, m in transformer.named_modules() if isinstance(m, torch.nn.Linear))
        pairs = {f"{layer}.{matrix}" for layer in linear for matrix in (DOWN, UP)}
        others = {key: value for key, value in weights.items() if key not in pairs}
        _add_to_weights(transformer, lora.file, others)
        weights = {key: value for key, value in weights.items() if key in pairs}
    if not weights:
        return
    try:
        config = _peft_config(lora.stated, weights)
        transformer.load_lora_adapter(weights, prefix=None, adapter_name="default", metadata=config)
    except LOADING_ERRORS as error:
        raise _does_not_fit(lora.file, error) from None
    # diffusers only warns about weights that it drops.
    if dropped := weights.keys() - get_peft_model_state_dict(transformer).keys():
        raise _does_not_fit(lora.file, f"{len(dropped)} weights match no layer, as {min(dropped)}")


@torch.no_grad()
def _add_to_weights(
    transformer: Any, file: Path, tensors: dict[str, Tensor], device: torch.device = CPU
) -> None:
    """Each sum is made on `device` in float32, so that it is quick and is rounded only once."""
    for name, tensor in tensors.items():
        if name.endswith(UP):
            continue
        try:
            change = tensor.to(device)
            weight = transformer.get_parameter(name.replace(DOWN, "weight"))
            if name.endswith(DOWN):
                change = tensors[name.replace(DOWN, UP)].to(device).flatten(1) @ change.flatten(1)
            weight.data = (weight.to(device) + change.view_as(weight)).to(weight.dtype).cpu()
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, IndexError, RuntimeError) as error:
            raise _does_not_fit(file, f"{name}: {error}") from None
        note_progress()


def _peft_config(stated: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any] | None:
    """Without a configuration, diffusers takes alpha to be the rank."""
    if not stated:
        return None
    ranks = {f"^{key}": value.shape[1] for key, value in weights.items() if UP in key}
    config = get_peft_kwargs(ranks, None, weights) if ranks else {}
    if "lora_alpha" in stated:
        config["alpha_pattern"] = {}
    return config | stated


def _does_not_fit(file: Path, reason: Exception | str) -> InputError:
    if isinstance(reason, Exception):
        reason = f"{type(reason).__name__}: {str(reason)[:MAX_REASON_LENGTH]}"
    return InputError(
        f"{file} is not an adapter for this model ({reason}). Name the one that it was trained on."
    )
