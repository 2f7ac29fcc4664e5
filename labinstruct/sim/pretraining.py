"""Train the simulated lab's base model on demonstrations, and save it as a stock pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
import tomli_w
import torch
from diffusers import AutoencoderKLWan, WanImageToVideoPipeline
from einops import rearrange
from torch import Tensor
from torch.nn.functional import mse_loss, pad

from labinstruct.benchmark.task import Level
from labinstruct.files import staged, write_text
from labinstruct.models.stock import hide_loading_bars
from labinstruct.progress import track
from labinstruct.seeds import derive_seed
from labinstruct.sim import networks, world
from labinstruct.sim.data import SPLITS, Job, jobs
from labinstruct.sim.demonstrations import Fault, demonstrate, spoil

TEXT_TOKENS = 10
STOCK_TEXT_TOKENS = 512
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
    vae_steps: int = 600
    transformer_steps: int = 2500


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
        return mse_loss(vae.decode(latents).sample, video)

    _fit(vae, loss, steps, peak_rate=1e-2, description="Teaching the VAE to draw")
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


def _train_transformer(transformer: torch.nn.Module, sets: Sequence[Examples], steps: int) -> None:
    def loss(step: int) -> Tensor:
        examples = sets[step % len(sets)]
        # Wan attends to padding. Now and then it gets the stock amount, to learn to ignore it.
        padded = step % 25 == 0
        chosen = torch.randint(len(examples.latents), (16 if padded else 32,))
        data, texts = examples.latents[chosen], examples.texts[chosen]
        if padded:
            texts = pad(texts, (0, 0, 0, STOCK_TEXT_TOKENS - TEXT_TOKENS))
        uniform = torch.rand(len(data))
        sigma = networks.SHIFT * uniform / (1 + (networks.SHIFT - 1) * uniform)
        noise = torch.randn_like(data)
        noisy = torch.lerp(data, noise, rearrange(sigma, "b -> b 1 1 1 1"))
        inputs = torch.cat([noisy, examples.conditions[chosen]], dim=1)
        return mse_loss(transformer(inputs, 1000 * sigma, texts).sample, noise - data)

    _fit(transformer, loss, steps, peak_rate=4e-3, description="Showing it faulty demonstrations")


def _fit(
    model: torch.nn.Module,
    loss: Callable[[int], Tensor],
    steps: int,
    peak_rate: float,
    description: str,
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, peak_rate, steps, pct_start=0.1, cycle_momentum=False
    )
    for step in track(range(steps), description):
        optimizer.zero_grad()
        loss(step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
    model.requires_grad_(False)


def _pixels(films: Sequence[np.ndarray]) -> Tensor:
    return rearrange(torch.from_numpy(np.stack(films)), "b t h w c -> b c t h w") / 127.5 - 1
