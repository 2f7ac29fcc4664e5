"""Train the simulated lab's base model on demonstrations, and save it as a stock pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
import tomli_w
import torch
from diffusers import AutoencoderKLWan, WanImageToVideoPipeline, WanTransformer3DModel
from einops import rearrange
from torch import Tensor
from torch.nn.functional import mse_loss

from labinstruct.benchmark.task import Level
from labinstruct.files import staged, write_text
from labinstruct.models.loading import hide_loading_bars
from labinstruct.seeds import derive_seed
from labinstruct.sim import networks, world
from labinstruct.sim.data import SPLITS, Job, jobs
from labinstruct.sim.demonstrations import Fault, demonstrate, spoil
from labinstruct.sim.fitting import fit

TEXT_TOKENS = 10
MAX_LOG_PADDING = 10
BATCH = 32
GENERATION = {
    "height": world.HEIGHT,
    "width": world.WIDTH,
    "fps": world.FPS,
    "steps": 8,
    "guidance": 1.0,
    "text_tokens": TEXT_TOKENS,
    "frames": world.FRAMES,
}


@dataclass(frozen=True)
class Effort:
    clips: int = 6000
    vae_steps: int = 350
    transformer_steps: int = 2200


@dataclass(frozen=True)
class Examples:
    """Encoded demonstrations of one length."""

    latents: Tensor
    conditions: Tensor
    texts: Tensor


def build_base_model(folder: Path, seed: int, effort: Effort) -> None:
    random = Random(derive_seed(seed, "demonstrations"))
    unseen = list(islice((job for job in jobs(seed) if job.split not in SPLITS), effort.clips))
    by_level = {level: [job for job in unseen if job.level is level] for level in Level}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "base model"))
        pipeline = networks.untrained_pipeline()
        _train_vae(pipeline.vae, by_level[Level.L2], random, effort.vae_steps)
        examples = [_encode(pipeline, level_jobs, random) for level_jobs in by_level.values()]
        _train_transformer(pipeline.transformer, examples, effort.transformer_steps)
    hide_loading_bars()
    with staged(folder) as stage:
        pipeline.save_pretrained(stage)
        write_text(stage / "generation.toml", tomli_w.dumps(GENERATION))


def _train_vae(vae: AutoencoderKLWan, pool: Sequence[Job], random: Random, steps: int) -> None:
    def clips(count: int) -> Tensor:
        # All faults equally often: the rare ones must be drawn well enough to be judged.
        chosen = zip(
            random.choices(pool, k=count), random.choices(list(Fault), k=count), strict=True
        )
        return _pixels([world.film(j.bench, spoil(j.steps, fault, random)) for j, fault in chosen])

    def loss(_: int) -> Tensor:
        video = clips(8)
        latents = vae.encode(video).latent_dist.mode()
        # The noise teaches the decoder to forgive the transformer's small errors.
        latents = latents + 0.1 * latents.detach().std() * torch.randn_like(latents)
        return mse_loss(vae.decode(latents).sample * emphasis, video * emphasis)

    # The wall is faint beside the beakers, yet a gate depends on it.
    emphasis = torch.ones(world.HEIGHT, world.WIDTH)
    emphasis[world.TILE] = 1.5
    fit(vae, loss, steps, "Teaching the VAE to draw", adam_rate=1e-2, muon_rate=7e-2)
    latents = vae.encode(clips(256)).latent_dist.mode()
    channels = rearrange(latents, "b c t h w -> c (b t h w)")
    vae.register_to_config(
        latents_mean=channels.mean(dim=1).tolist(), latents_std=channels.std(dim=1).tolist()
    )


def _encode(pipeline: WanImageToVideoPipeline, pool: Sequence[Job], random: Random) -> Examples:
    vae = pipeline.vae
    mean, std = (
        rearrange(torch.tensor(values), "c -> c 1 1 1")
        for values in (vae.config.latents_mean, vae.config.latents_std)
    )

    def encode(videos: Tensor) -> Tensor:
        return (
            torch.cat([vae.encode(v).latent_dist.mode() for v in videos.split(128)]) - mean
        ) / std

    videos = _pixels([world.film(job.bench, demonstrate(job.steps, random)) for job in pool])
    latents = encode(videos)
    # As the pipeline conditions: a mask of the given frame, then the photo followed by zeros.
    videos[:, :, 1:] = 0
    mask = torch.zeros_like(latents[:, :4])
    mask[:, :, 0] = 1
    with torch.no_grad():
        texts, _ = pipeline.encode_prompt(
            [world.instruction(job.bench, job.steps) for job in pool],
            do_classifier_free_guidance=False,
            max_sequence_length=TEXT_TOKENS,
        )
    return Examples(latents, torch.cat([mask, encode(videos)], dim=1), texts)


def _train_transformer(
    transformer: WanTransformer3DModel, sets: Sequence[Examples], steps: int
) -> None:
    """Wan attends to the padding of its text, of which the stock pipeline adds 500 tokens.

    A bias of log n counts a padding token n times at no cost, so the model learns to ignore it.
    """
    padding_bias = torch.empty(BATCH, 1, 1, TEXT_TOKENS)
    hooks = [
        block.attn2.register_forward_pre_hook(lambda _, args: (*args[:2], padding_bias, None))
        for block in transformer.blocks
    ]

    def loss(step: int) -> Tensor:
        examples = sets[step % len(sets)]
        chosen = torch.randint(len(examples.latents), (BATCH,))
        data, texts = examples.latents[chosen], examples.texts[chosen]
        log_copies = torch.rand(BATCH, 1) * MAX_LOG_PADDING * min(1, 2 * step / steps)
        padding_bias[:, 0, 0] = log_copies * (texts == 0).all(dim=-1)

        uniform = torch.rand(BATCH)
        sigma = networks.SHIFT * uniform / (1 + (networks.SHIFT - 1) * uniform)
        noise = torch.randn_like(data)
        noisy = torch.lerp(data, noise, rearrange(sigma, "b -> b 1 1 1 1"))
        inputs = torch.cat([noisy, examples.conditions[chosen]], dim=1)
        return mse_loss(transformer(inputs, 1000 * sigma, texts).sample, noise - data)

    fit(transformer, loss, steps, "Showing it faulty demonstrations", adam_rate=4e-3)
    for hook in hooks:
        hook.remove()


def _pixels(films: Sequence[np.ndarray]) -> Tensor:
    return rearrange(torch.from_numpy(np.stack(films)), "b t h w c -> b c t h w") / 127.5 - 1
