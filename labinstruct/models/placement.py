"""Which parts of a pipeline live on the GPU, and which only visit it."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import cpu_offload_with_hook
from diffusers.hooks import apply_group_offloading

from labinstruct.models.family import Family
from labinstruct.models.loading import Loading
from labinstruct.models.traits import Traits

ENCODERS = ("text_encoder", "image_encoder", "connectors")


def place(family: Family, traits: Traits, device: torch.device, loading: Loading) -> None:
    by_layer = {"none": (), "encoders": ENCODERS, "all": (*ENCODERS, *family.transformers)}
    for name, part in family.pipeline.components.items():
        # A pipeline moves its safety checker itself, for as long as it needs it.
        if not isinstance(part, torch.nn.Module) or name == "safety_checker":
            continue
        if name in by_layer[loading.offload]:
            apply_group_offloading(part, onload_device=device, offload_type="leaf_level")
        elif name == "vae" and loading.offload != "none" and traits.vae_can_wait_on_cpu:
            _visit_whole(part, device)
        else:
            part.to(device)


def _visit_whole(vae: Any, device: torch.device) -> None:
    """Layer by layer, its weights would cross the bus again for every few frames."""
    _, hook = cpu_offload_with_hook(vae, device)

    def then_leave(work: Callable[..., Any]) -> Callable[..., Any]:
        def visit(*arguments: Any, **options: Any) -> Any:
            result = work(*arguments, **options)
            hook.offload()
            return result

        return visit

    vae.encode, vae.decode = then_leave(vae.encode), then_leave(vae.decode)
