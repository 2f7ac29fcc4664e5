"""Train the simulated lab's base model on demonstrations, and save it as a diffusers pipeline."""

from collections.abc import Callable, Sequence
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
from torch.nn.functional import cross_entropy, mse_loss

from labinstruct.data.task import Level
from labinstruct.files import staged, write_text
from labinstruct.models.loading import hide_loading_bars
from labinstruct.progress import track
from labinstruct.seeds import derive_seed
from labinstruct.sim import networks, world
from labinstruct.sim.data import SPLITS, Scenario, scenarios
from labinstruct.sim.demonstrations import Fault
from labinstruct.sim.labs import Lab

MAX_LOG_PADDING = 10
BATCH = 32
TEXT_DROPOUT = 0.1


@dataclass(frozen=True)
class Examples:
    """Encoded demonstrations of one length."""

    latents: Tensor
    conditions: Tensor
    texts: Tensor


def build_base_model(folder: Path, seed: int, lab: Lab) -> None:
    random, effort = Random(derive_seed(seed, "demonstrations")), lab.effort
    outside_the_data = (each for each in scenarios(seed, lab) if each.split not in SPLITS)
    unseen = list(islice(outside_the_data, effort.clips))
    by_level = {
        level: [scenario for scenario in unseen if scenario.level is level] for level in Level
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "base model"))
        pipeline = networks.untrained_pipeline(lab.layers)
        _train_vae(pipeline.vae, by_level[Level.L2], random, lab)
        if effort.text_steps:
            _train_text_encoder(pipeline, unseen, random, lab)
        examples = [_encode(pipeline, of_level, random, lab) for of_level in by_level.values()]
        _train_transformer(pipeline.transformer, examples, lab)
    generation = {
        "height": world.HEIGHT,
        "width": world.WIDTH,
        "fps": world.FPS,
        "steps": lab.sampling_steps,
        "guidance": lab.guidance,
        "text_tokens": lab.text_tokens,
        "frames": lab.frames,
    }
    hide_loading_bars()
    with staged(folder) as stage:
        pipeline.save_pretrained(stage)
        write_text(stage / "generation.toml", tomli_w.dumps(generation))


def _train_text_encoder(
    pipeline: WanImageToVideoPipeline, pool: Sequence[Scenario], random: Random, lab: Lab
) -> None:
    """Teach each word's features to tell the word and its place, as a real encoder's do."""
    sizes = [len(networks.WORDS), lab.text_tokens]
    probe = torch.nn.Linear(networks.TEXT_WIDTH, sum(sizes))

    def loss(_: int) -> Tensor:
        chosen = random.choices(pool, k=BATCH)
        instructions = [world.instruction(each.bench, each.steps) for each in chosen]
        tokens = pipeline.tokenizer(instructions, padding=True, return_tensors="pt")
        words, is_word = tokens.input_ids, tokens.attention_mask.bool()
        features = pipeline.text_encoder(words, tokens.attention_mask).last_hidden_state
        word, place = probe(features[is_word]).split(sizes, dim=1)
        return cross_entropy(word, words[is_word]) + cross_entropy(place, is_word.nonzero()[:, 1])

    both = torch.nn.ModuleList([pipeline.text_encoder, probe])
    _fit(both, loss, lab.effort.text_steps, "Pretraining the text encoder", adam_rate=2e-2)


def _train_vae(vae: AutoencoderKLWan, pool: Sequence[Scenario], random: Random, lab: Lab) -> None:
    def clips(count: int) -> Tensor:
        # Use all faults equally often, so that the VAE also decodes the rare ones clearly.
        chosen = zip(
            random.choices(pool, k=count), random.choices(list(Fault), k=count), strict=True
        )
        return _pixels(
            [world.render(s.bench, lab.worker.with_fault(s.steps, f, random)) for s, f in chosen]
        )

    def loss(_: int) -> Tensor:
        video = clips(8)
        latents = vae.encode(video).latent_dist.mode()
        # The noise makes the decoder robust to the transformer's small errors.
        latents = latents + 0.1 * latents.detach().std() * torch.randn_like(latents)
        return mse_loss(vae.decode(latents).sample * pixel_weights, video * pixel_weights)

    # The wall has less contrast than the beakers, but the scene gate depends on it.
    pixel_weights = torch.ones(world.HEIGHT, world.WIDTH)
    pixel_weights[world.TILE] = 1.5
    _fit(vae, loss, lab.effort.vae_steps, "Pretraining the VAE", adam_rate=1e-2, muon_rate=7e-2)
    latents = vae.encode(clips(256)).latent_dist.mode()
    channels = rearrange(latents, "b c t h w -> c (b t h w)")
    vae.register_to_config(
        latents_mean=channels.mean(dim=1).tolist(), latents_std=channels.std(dim=1).tolist()
    )


def _encode(
    pipeline: WanImageToVideoPipeline, pool: Sequence[Scenario], random: Random, lab: Lab
) -> Examples:
    vae = pipeline.vae
    mean, std = (
        rearrange(torch.tensor(values), "c -> c 1 1 1")
        for values in (vae.config.latents_mean, vae.config.latents_std)
    )

    def encode(videos: Tensor) -> Tensor:
        return (
            torch.cat([vae.encode(v).latent_dist.mode() for v in videos.split(128)]) - mean
        ) / std

    videos = _pixels([world.render(s.bench, lab.worker.demonstrate(s.steps, random)) for s in pool])
    latents = encode(videos)
    # The pipeline's conditioning: a mask of the first frame, and the photo followed by zeros.
    videos[:, :, 1:] = 0
    mask = torch.zeros_like(latents[:, :4])
    mask[:, :, 0] = 1
    with torch.no_grad():
        texts, _ = pipeline.encode_prompt(
            [world.instruction(scenario.bench, scenario.steps) for scenario in pool],
            do_classifier_free_guidance=False,
            max_sequence_length=lab.text_tokens,
        )
    return Examples(latents, torch.cat([mask, encode(videos)], dim=1), texts)


def _train_transformer(
    transformer: WanTransformer3DModel, sets: Sequence[Examples], lab: Lab
) -> None:
    """Train with flow matching, and teach the model to ignore the padding of its text.

    Wan attends to padding, and the diffusers pipeline adds 500 tokens of it by default. An
    attention bias of log n has the effect of n copies of a padding token, at no extra cost.
    """
    steps = lab.effort.transformer_steps
    padding_bias = torch.empty(BATCH, 1, 1, lab.text_tokens)
    hooks = [
        block.attn2.register_forward_pre_hook(lambda _, args: (*args[:2], padding_bias, None))
        for block in transformer.blocks
    ]

    def loss(step: int) -> Tensor:
        examples = sets[step % len(sets)]
        chosen = torch.randint(len(examples.latents), (BATCH,))
        data, texts = examples.latents[chosen], examples.texts[chosen]
        if lab.guidance > 1:  # guidance needs a prediction without the text
            texts = texts * (torch.rand(BATCH, 1, 1) > TEXT_DROPOUT)
        log_copies = torch.rand(BATCH, 1) * MAX_LOG_PADDING * min(1, 2 * step / steps)
        padding_bias[:, 0, 0] = log_copies * (texts == 0).all(dim=-1)

        uniform = torch.rand(BATCH)
        sigma = networks.SHIFT * uniform / (1 + (networks.SHIFT - 1) * uniform)
        noise = torch.randn_like(data)
        noisy = torch.lerp(data, noise, rearrange(sigma, "b -> b 1 1 1 1"))
        inputs = torch.cat([noisy, examples.conditions[chosen]], dim=1)
        return mse_loss(transformer(inputs, 1000 * sigma, texts).sample, noise - data)

    muon_rate = lab.effort.transformer_muon_rate
    _fit(transformer, loss, steps, "Pretraining the transformer", 4e-3, muon_rate)
    for hook in hooks:
        hook.remove()


def _fit(
    model: torch.nn.Module,
    loss: Callable[[int], Tensor],
    steps: int,
    description: str,
    adam_rate: float,
    muon_rate: float = 0,
) -> None:
    """With `muon_rate`, Muon trains the kernels. The VAE then needs a third of Adam's steps."""
    weights = dict(model.named_parameters())
    names = [n for n, w in weights.items() if muon_rate and n.endswith("weight") and w.ndim > 1]
    kernels = [weights.pop(name) for name in names]
    matrices = [kernel.detach().flatten(1) for kernel in kernels]  # views: Muon takes only 2-D

    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(weights.values(), adam_rate, (0.9, 0.99), weight_decay=0, fused=True)
    ]
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, muon_rate, weight_decay=0, momentum=0.9))

    def warm_up_then_decay(step: int) -> float:
        return min(10 * (step + 1) / steps, 1 - step / steps)

    schedules = [torch.optim.lr_scheduler.LambdaLR(each, warm_up_then_decay) for each in optimizers]
    for step in track(range(steps), description):
        model.zero_grad()
        loss(step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for matrix, kernel in zip(matrices, kernels, strict=True):
            matrix.grad = None if kernel.grad is None else kernel.grad.flatten(1)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
    model.requires_grad_(False)


def _pixels(videos: Sequence[np.ndarray]) -> Tensor:
    return rearrange(torch.from_numpy(np.stack(videos)), "b t h w c -> b c t h w") / 127.5 - 1
