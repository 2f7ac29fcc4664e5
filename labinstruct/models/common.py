"""Helpers that several built-in families use."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor


def with_shift(scheduler: Any, shift: float | None) -> Any:
    """Return a new scheduler with this shift. Each scheduler class takes the keys that it knows."""
    if shift is None:
        return scheduler.from_config(scheduler.config)
    return scheduler.from_config(
        scheduler.config,
        shift=shift,
        flow_shift=shift,
        # With either of these on, the shift would be ignored.
        use_karras_sigmas=False,
        use_dynamic_shifting=False,
    )


def expand_batch(videos: Tensor, shared: Tensor) -> Tensor:
    """Expand `shared` from [1, ...] to [B, ...], where B is len(videos), without copying it."""
    return shared.expand(len(videos), *shared.shape[1:])


def decode_wan(vae: Any, latents: Tensor) -> Tensor:
    """Decode [B, C, T, H, W] with Wan's VAE to [B, frames, height, width, 3], from 0 to 1."""
    mean, std = _mean_and_std(vae, latents)
    videos: Tensor = vae.decode(latents * std + mean).sample / 2 + 0.5
    return rearrange(videos, "b c t h w -> b t h w c")


@torch.no_grad()
def encode_wan(vae: Any, videos: Tensor) -> Tensor:
    """Encode [B, 3, frames, height, width], from -1 to 1, with Wan's VAE to [B, C, T, H, W]."""
    latents: Tensor = vae.encode(videos).latent_dist.mode()
    mean, std = _mean_and_std(vae, latents)
    return (latents - mean) / std


def _mean_and_std(vae: Any, latents: Tensor) -> list[Tensor]:
    per_channel = (vae.config.latents_mean, vae.config.latents_std)
    return [rearrange(latents.new_tensor(values), "c -> c 1 1 1") for values in per_channel]
