"""What more than one family needs."""

from typing import Any

from einops import rearrange
from torch import Tensor


def with_shift(scheduler: Any, shift: float | None) -> Any:
    """A fresh copy. Each scheduler class takes the keys that it knows."""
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


def is_second_experts(timestep: Tensor, scheduler: Any, boundary_ratio: float | None) -> bool:
    """diffusers hands the low-noise steps to `transformer_2`."""
    if boundary_ratio is None:
        return False
    return bool(timestep < boundary_ratio * scheduler.config.num_train_timesteps)


def for_each(videos: Tensor, shared: Tensor) -> Tensor:
    """Repeat a batch of one, without copying it."""
    return shared.expand(len(videos), *shared.shape[1:])


def decode_wan(vae: Any, latents: Tensor) -> Tensor:
    """To [videos, frames, height, width, 3], from 0 to 1. Cosmos3 has Wan's VAE too."""
    mean, std = (
        rearrange(latents.new_tensor(values), "c -> c 1 1 1")
        for values in (vae.config.latents_mean, vae.config.latents_std)
    )
    videos: Tensor = vae.decode(latents * std + mean).sample / 2 + 0.5
    return rearrange(videos, "b c t h w -> b t h w c")
