"""From a model to its family's class, and to its weights."""

import diffusers.utils.logging
import torch
import transformers.utils.logging
from safetensors import SafetensorError

from labinstruct.errors import InputError
from labinstruct.liveness import waiting
from labinstruct.models.base import Family
from labinstruct.models.families.cosmos import Cosmos
from labinstruct.models.families.lingbot import LingBot
from labinstruct.models.families.ltx import Ltx
from labinstruct.models.families.minimax import MiniMax
from labinstruct.models.families.wan import Wan
from labinstruct.models.registry import Model
from labinstruct.models.settings import PLAIN, LoadingSettings

FAMILIES: dict[str, type[Family]] = {
    "wan": Wan,
    "ltx": Ltx,
    "cosmos": Cosmos,
    "minimax": MiniMax,
    "lingbot": LingBot,
}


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
    """Onto the CPU, in the precision for `device`. Add any adapter, and then `place` it."""
    hide_loading_bars()
    pinned = loading.model_copy(update={"revision": model.commit})
    try:
        with waiting():
            family = FAMILIES[model.spec.family].load(model.name, precision(dtype, device), pinned)
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{model.name} cannot be loaded: {error}") from None
    family.pipeline.set_progress_bar_config(disable=True)
    if loading.vae_tiling:
        family.pipeline.vae.enable_tiling()
    return family
