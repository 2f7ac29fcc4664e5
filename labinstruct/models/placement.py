"""Move a pipeline's components to the GPU, or offload them to the CPU while they are idle."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import cpu_offload_with_hook
from diffusers.hooks import apply_group_offloading
from torch import nn

from labinstruct.liveness import note_progress
from labinstruct.models.base import Family, ModelSpec
from labinstruct.models.settings import LoadingSettings


def networks(family: Family) -> dict[str, nn.Module]:
    """Return the components with weights, except the safety checker, which the pipeline moves."""
    return {
        name: part
        for name, part in family.pipeline.components.items()
        if isinstance(part, nn.Module) and name != "safety_checker"
    }


def offloaded(family: Family, spec: ModelSpec, loading: LoadingSettings) -> set[str]:
    """Return the names of the components that stay on the CPU while they are idle."""
    return {name for name in networks(family) if is_offloaded(name, spec, loading)}


def is_offloaded(component: str, spec: ModelSpec, loading: LoadingSettings) -> bool:
    if is_transformer(component):
        return loading.offload == "all"
    return loading.offload != "none" and component in spec.offloadable


def is_transformer(component: str) -> bool:
    return component == "transformer" or component.startswith("transformer_")


def place(family: Family, spec: ModelSpec, device: torch.device, loading: LoadingSettings) -> None:
    on_cpu = offloaded(family, spec, loading)
    for name, part in networks(family).items():
        if name not in on_cpu:
            # Mapped weights are first read here, which on slow storage outlasts the watchdog.
            for layer in part.modules():
                if not list(layer.children()):
                    note_progress(layer.to(device))
            part.to(device)
        elif name == "vae":
            _offload_whole(part, device)
        else:
            _offload_by_layer(part, device)
    for transformer in family.transformers.values():
        transformer.register_forward_hook(note_progress)


def _offload_by_layer(part: nn.Module, device: torch.device) -> None:
    apply_group_offloading(part, onload_device=device, offload_type="leaf_level")
    for module in part.modules():
        if weights := list(module.parameters(recurse=False)):
            module.register_forward_hook(_restore_hook(weights))


def _offload_whole(vae: Any, device: torch.device) -> None:
    """Move the VAE as a whole. Layer by layer, it would be copied again for every few frames."""
    _, hook = cpu_offload_with_hook(vae, device)
    restore = _restore_hook(list(vae.parameters()))

    def then_offload(work: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            result = work(*arguments, **options)
            restore()
            hook.offload()
            return result

        return call

    vae.encode, vae.decode = then_offload(vae.encode), then_offload(vae.decode)


def _restore_hook(weights: list[nn.Parameter]) -> Callable[..., None]:
    """Return a hook that points the weights back at the host memory that all processes share.

    A copy from the GPU would be private to this process.
    """
    originals = [weight.data for weight in weights]

    def restore(*_: object) -> None:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original

    return restore
