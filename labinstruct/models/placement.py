"""Which parts of a pipeline live on the GPU, and which only visit it."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import cpu_offload_with_hook
from diffusers.hooks import apply_group_offloading
from torch import nn

from labinstruct.liveness import note_progress
from labinstruct.models.base import Family
from labinstruct.models.settings import LoadingSettings
from labinstruct.models.traits import ModelSpec

ENCODERS = ("text_encoder", "image_encoder", "connectors")


def networks(family: Family) -> dict[str, nn.Module]:
    """Without the safety checker, which a pipeline moves itself for as long as it needs it."""
    return {
        name: part
        for name, part in family.pipeline.components.items()
        if isinstance(part, nn.Module) and name != "safety_checker"
    }


def offloaded(family: Family, spec: ModelSpec, loading: LoadingSettings) -> set[str]:
    """The parts that wait on the CPU."""
    if loading.offload == "none":
        return set()
    names = set(ENCODERS)
    if spec.vae_can_wait_on_cpu:
        names.add("vae")
    if loading.offload == "all":
        names.update(family.transformers)
    return names & networks(family).keys()


def place(family: Family, spec: ModelSpec, device: torch.device, loading: LoadingSettings) -> None:
    visitors = offloaded(family, spec, loading)
    for name, part in networks(family).items():
        if name not in visitors:
            part.to(device)
        elif name == "vae":
            _visit_whole(part, device)
        else:
            _visit_by_layer(part, device)
    for transformer in family.transformers.values():
        transformer.register_forward_hook(note_progress)


def _visit_by_layer(part: nn.Module, device: torch.device) -> None:
    apply_group_offloading(part, onload_device=device, offload_type="leaf_level")
    for module in part.modules():
        if weights := list(module.parameters(recurse=False)):
            module.register_forward_hook(_way_back(weights))


def _visit_whole(vae: Any, device: torch.device) -> None:
    """Layer by layer, its weights would cross the bus again for every few frames."""
    _, hook = cpu_offload_with_hook(vae, device)
    go_back = _way_back(list(vae.parameters()))

    def then_leave(work: Callable[..., Any]) -> Callable[..., Any]:
        def visit(*arguments: Any, **options: Any) -> Any:
            result = work(*arguments, **options)
            go_back()
            hook.offload()
            return result

        return visit

    vae.encode, vae.decode = then_leave(vae.encode), then_leave(vae.decode)


def _way_back(weights: list[nn.Parameter]) -> Callable[..., None]:
    """To the memory that all processes share. A copy from the GPU would be this one's alone."""
    originals = [weight.data for weight in weights]

    def go_back(*_: object) -> None:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original

    return go_back
