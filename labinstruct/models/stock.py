"""Load a model, and generate with its stock pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import diffusers.utils.logging
import torch
import transformers.utils.logging
from safetensors import SafetensorError

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest
from labinstruct.models.adapter_files import adapter_files, adapter_fingerprint
from labinstruct.models.catalogue import Model
from labinstruct.models.family import Family
from labinstruct.models.generation import Generation
from labinstruct.models.wan import Wan
from labinstruct.video.clip import Clip


def hide_loading_bars() -> None:
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()


def load_family(model: Model, device: torch.device, dtype: str = "auto") -> Family:
    if dtype == "auto":
        dtype = "bfloat16" if device.type == "cuda" else "float32"
    hide_loading_bars()
    try:
        return Wan.load(model.name, device, getattr(torch, dtype))
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{model.name} cannot be loaded: {error}") from None


@dataclass(frozen=True)
class StockGenerator:
    model: Model
    settings: Generation
    adapter: str | None
    """What tells this adapter from any other."""
    family: Callable[[], Family]
    """Called only once a video is needed."""

    @classmethod
    def open(cls, model: Model, settings: Generation, lora: Path | None) -> Self:
        @cache
        def family() -> Family:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            loaded = load_family(model, device)
            if lora:
                _load_adapter(loaded, lora, model)
            return loaded

        return cls(model, settings, adapter_fingerprint(lora) if lora else None, family)

    def provenance(self, task: Task) -> dict[str, Any]:
        return {
            "model": self.model.name,
            "revision": self.model.revision,
            "adapter": self.adapter,
            "instruction": task.instruction,
            "first_frame": digest(task.first_frame.read_bytes()),
            **self.model.shot(task, self.settings).model_dump(),
        }

    def generate(self, task: Task, seed: int) -> Clip:
        return self.family().generate(task, self.model.shot(task, self.settings), seed)


def _load_adapter(family: Family, folder: Path, model: Model) -> None:
    if len(adapter_files(folder)) > len(family.transformers):
        raise InputError(f"{folder} holds adapters for more experts than {model.name} has.")
    try:
        family.load_adapter(folder)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder} is no adapter for {model.name}: {str(error)[:300]}") from None
