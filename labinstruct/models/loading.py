"""Load a model's weights through its family."""

from pathlib import Path

import diffusers.utils.logging
import torch
import transformers.utils.logging
from safetensors import SafetensorError

from labinstruct.errors import InputError
from labinstruct.liveness import waiting
from labinstruct.models.base import Family
from labinstruct.models.placement import is_transformer
from labinstruct.models.registry import Model
from labinstruct.models.saved_lora import merge_adapter
from labinstruct.models.settings import PLAIN, LoadingSettings
from labinstruct.models.speed import choose_tf32, require_attention_backend, speed_up


def hide_loading_bars() -> None:
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()


def precision(dtype: str, device: torch.device) -> torch.dtype:
    if dtype == "auto":
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[dtype]


def load_family(
    model: Model, device: torch.device, dtype: str = "auto", loading: LoadingSettings = PLAIN
) -> Family:
    """Load onto the CPU, in the dtype for `device`. Add any adapter, and then call `place`."""
    hide_loading_bars()
    weights_dtype = precision(dtype, device)
    require_attention_backend(model.spec, device, weights_dtype, loading)
    choose_tf32(model.spec, device, weights_dtype)
    pinned = loading.model_copy(update={"revision": model.commit})
    try:
        with waiting():
            family = model.family_class.load(model.name, weights_dtype, pinned)
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{model.name} cannot be loaded: {error}") from error
    _check_attributes(family, model.family)
    if loading.frozen_lora:
        merge_adapter(family, Path(loading.frozen_lora).expanduser(), device, model.renames_loras)
    family.pipeline.set_progress_bar_config(disable=True)
    if loading.vae_tiling:
        family.pipeline.vae.enable_tiling()
    speed_up(family, loading)
    return family


def _check_attributes(family: Family, name: str) -> None:
    if missing := [key for key in ("pipeline", "transformers") if not hasattr(family, key)]:
        raise InputError(
            f"What {name}.load returned lacks {', '.join(missing)}. Return an instance that has "
            "every member of labinstruct.models.Family."
        )
    names = list(family.transformers)
    if "transformer" not in names or not all(map(is_transformer, names)):
        raise InputError(
            f"{name}.transformers has the keys {names}, but adapter files are named after them. "
            "Use 'transformer', and 'transformer_2' for a second expert."
        )
    classes = {type(module).__name__ for module in family.transformers["transformer"].modules()}
    if classes.isdisjoint(family.block_classes):
        raise InputError(
            f"{name}.block_classes is {family.block_classes!r}, but the transformer has no such "
            f"module. Make it a tuple of names from: {', '.join(sorted(classes))}."
        )
