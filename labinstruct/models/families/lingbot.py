"""LingBot Video, dense or mixture of experts, through the vendor's package `lingbot_video`."""

import os
from functools import partial
from typing import Any, Self

import torch
from diffusers import AutoencoderKLWan
from diffusers.loaders import PeftAdapterMixin
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForImageTextToText, AutoProcessor

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.models.base import Encoding, ModelSpec, ReadConfig
from labinstruct.models.common import decode_wan, encode_wan
from labinstruct.models.settings import (
    MAX_FRAMES,
    FrameCounts,
    GenerationParams,
    GenerationSettings,
    LoadingSettings,
)
from labinstruct.models.sizes import short_side_480
from labinstruct.video.clip import Clip

USAGE = """\
import torch
from diffusers import AutoencoderKLWan
from diffusers.loaders import PeftAdapterMixin
from transformers import AutoModelForImageTextToText, AutoProcessor

import lingbot_video  # pip install torchvision git+https://github.com/Robbyant/lingbot-video


class Transformer(lingbot_video.LingBotVideoTransformer3DModel, PeftAdapterMixin):
    pass


{% include "setup" %}


def load(kind, part, **options):
    return kind.from_pretrained(model, revision=revision, subfolder=part, **options)


pipeline = lingbot_video.LingBotVideoImageToVideoPipeline(
    transformer=load(Transformer, "transformer", dtype=dtype),
    vae=load(AutoencoderKLWan, "vae", dtype=torch.float32),
    text_encoder=load(AutoModelForImageTextToText, "text_encoder", dtype=dtype),
    processor=load(AutoProcessor, "processor"),
    scheduler=load(lingbot_video.FlowUniPCMultistepScheduler, "scheduler"),
).to(device)
{% include "frozen_in_transformer" %}
pipeline.transformer.load_lora_adapter(".", weight_name=weights)


def generate(photo, instruction, frames, seed):
    pixels = pipeline.preprocess_image(photo, photo.height, photo.width)
    return pipeline(
{% include "arguments" %}
        cond_latent=pipeline.encode_image_latent(pixels, torch.Generator().manual_seed(0)),
        num_inference_steps={{ settings.steps }},
        guidance_scale={{ settings.guidance }},
        shift={{ settings.shift }},
{% if settings.negative_prompt %}
        negative_prompt={{ settings.negative_prompt | pprint }},
{% endif %}
    ).frames[0]
"""
SPEC = ModelSpec(
    defaults=GenerationSettings(
        frames=FrameCounts(L1=97, L2=289), fps=24, steps=40, guidance=3, shift=3
    ),
    canvas=short_side_480,
    frames=range(5, MAX_FRAMES + 1, 4),
    side_multiple=16,
    unused=("text_tokens",),
    offloadable=("text_encoder",),  # not the VAE, because the pipeline would decode on the CPU
    packages={
        "torchvision": "torchvision",  # the package imports it without declaring it
        "lingbot_video": "git+https://github.com/Robbyant/lingbot-video",
    },
    usage=USAGE,
    json_captions=True,
    tokenizer="processor",
    max_tokens=35_000,  # the package reads 37,698, which include its template and the photo
    min_guidance=1,
)
DEFAULT_KERNELS = {
    "LINGBOT_MOE_EXPERT_BACKEND": "grouped_mm",
    "LINGBOT_MOE_REORDER_BACKEND": "sort",
    "LINGBOT_MOE_RESTORE_BACKEND": "scatter",
}


class LingBot:
    # The routed experts are bare tensors, which peft's layers cannot wrap.
    lora_targets = r"blocks\.\d+\.(attn\.to_(q|k|v|out)|ffn\.(shared_experts\.)?\w+_proj)"
    block_classes: tuple[str, ...] = ("LingBotVideoBlock",)

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.transformers = {"transformer": pipeline.transformer}

    @classmethod
    def spec(cls, read_config: ReadConfig) -> ModelSpec:
        return SPEC

    @classmethod
    def load(cls, name: str, dtype: torch.dtype, loading: LoadingSettings) -> Self:
        """Load each component alone, so that no remote code runs and no refiner is downloaded."""
        _refuse_unsupported_options(loading)
        from lingbot_video import FlowUniPCMultistepScheduler, LingBotVideoImageToVideoPipeline

        at = {"revision": loading.revision}
        schedule = FlowUniPCMultistepScheduler.load_config(name, subfolder="scheduler", **at)
        if (kind := schedule.get("_class_name")) != FlowUniPCMultistepScheduler.__name__:
            raise InputError(
                f"its scheduler is a {kind}, but its videos would be sampled with UniPC. "
                "Use a checkpoint that is not distilled."
            )

        def weights(kind: Any, part: str, dtype: torch.dtype) -> Any:
            return kind.from_pretrained(
                name, subfolder=part, dtype=dtype, use_safetensors=True, **at
            )

        pipeline = LingBotVideoImageToVideoPipeline(
            transformer=weights(_trainable_transformer(), "transformer", dtype),
            text_encoder=weights(AutoModelForImageTextToText, "text_encoder", dtype),
            vae=weights(AutoencoderKLWan, "vae", torch.float32),
            processor=AutoProcessor.from_pretrained(name, subfolder="processor", **at),
            scheduler=FlowUniPCMultistepScheduler.from_config(schedule),
        )
        return cls(pipeline)

    def generate(self, task: Task, params: GenerationParams, seed: int) -> Clip:
        photo = _photo(self.pipeline, task, params)
        [frames] = self.pipeline(
            prompt=task.instruction,
            image_tensor=photo,
            cond_latent=_photo_latents(self.pipeline, photo),
            negative_prompt=_negative_prompt(params),
            height=params.height,
            width=params.width,
            num_frames=params.frames,
            num_inference_steps=params.steps,
            guidance_scale=params.guidance,
            shift=params.shift,
            generator=torch.Generator().manual_seed(seed),
        ).frames
        return Clip.of(frames, params.fps)

    @torch.no_grad()
    def encode(self, task: Task, params: GenerationParams) -> Encoding:
        pipeline, photo = self.pipeline, _photo(self.pipeline, task, params)
        encoding = {"photo": _photo_latents(pipeline, photo)}
        prompts = [task.instruction]
        if params.guidance > 1:
            prompts.append(_negative_prompt(params))
        for number, prompt in enumerate(prompts):
            encoding[f"text{number}"], encoding[f"mask{number}"] = pipeline.encode_prompt(
                prompt, images=[pipeline._vlm_image(photo)], device=pipeline.transformer.device
            )
        return encoding

    def flow(self, task: Task, params: GenerationParams, encoding: Encoding) -> "LingBotFlow":
        return LingBotFlow(self.pipeline, params, encoding)

    def encode_video(self, flow: "LingBotFlow", video: Tensor) -> Tensor:
        return encode_wan(self.pipeline.vae, video)


class LingBotFlow:
    """Latents are [B, C, T, H, W]."""

    def __init__(self, pipeline: Any, params: GenerationParams, encoding: Encoding) -> None:
        self._pipeline, self._params = pipeline, params
        device = pipeline.transformer.device
        pipeline.scheduler.set_timesteps(params.steps, device=device, shift=params.shift)
        self.sigmas: list[float] = pipeline.scheduler.sigmas.tolist()
        self._timesteps = pipeline.scheduler.timesteps

        self._photo_latents = encoding["photo"].to(device)
        self._texts = [
            (encoding[f"text{number}"].to(device), encoding[f"mask{number}"].to(device))
            for number in range(2 if params.guidance > 1 else 1)
        ]
        channels, _, height, width = self._photo_latents.shape[1:]
        frames = (params.frames - 1) // pipeline.vae_scale_factor_temporal + 1
        shape = (channels, frames, height, width)
        self.latent_mask = torch.ones(shape, dtype=torch.bool, device=device)
        self.latent_mask[:, 0] = False

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        # One video at a time: a batch needs FlashAttention 3.
        videos = self._with_first_frame(latents).split(1)
        cond, *uncond = (
            torch.cat([self._predict(video, step, *text) for video in videos])
            for text in self._texts
        )
        return torch.lerp(uncond[0], cond, self._params.guidance) if uncond else cond

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Clip]:
        videos = decode_wan(self._pipeline.vae, self._with_first_frame(latents))
        return [Clip.of(video, self._params.fps) for video in videos]

    def _with_first_frame(self, latents: Tensor) -> Tensor:
        return torch.where(self.latent_mask, latents, self._photo_latents)

    def _predict(self, video: Tensor, step: int, text: Tensor, mask: Tensor) -> Tensor:
        from lingbot_video.pipeline_lingbot_video import _transformer_timestep

        transformer = self._pipeline.transformer
        dtype = transformer.patch_embedder.weight.dtype
        timestep = _transformer_timestep(self._timesteps[step], dtype).expand(1)
        velocity: Tensor = transformer(video, timestep, text.to(dtype), mask).sample
        return velocity.float()


def _refuse_unsupported_options(loading: LoadingSettings) -> None:
    if os.environ.get("LINGBOT_FUSED_QKV_LINEAR") == "1":
        raise InputError("LINGBOT_FUSED_QKV_LINEAR is 1, which bypasses adapters. Unset it.")
    if loading.offload == "all":
        raise InputError(
            "offload is 'all', but LingBot Video reads its experts' weights directly, "
            "so they would stay on the CPU. Use 'encoders'."
        )
    for key in ("attention_backend", "compile", "float8_weights"):
        if getattr(loading, key):
            raise InputError(
                f"{key} is set, but LingBot Video's transformer is not one of diffusers' own, "
                "and is not known to support it. Leave it out."
            )
    for switch, default in DEFAULT_KERNELS.items():
        if (kernel := os.environ.get(switch, default)) != default:
            raise InputError(
                f"{switch} is {kernel!r}, and only {default!r} is known to keep the model's "
                "precision and to pass gradients. Unset it."
            )


def _trainable_transformer() -> Any:
    """Add adapters and gradient checkpointing to the package's transformer, which has neither."""
    from lingbot_video import LingBotVideoTransformer3DModel

    class TrainableTransformer(LingBotVideoTransformer3DModel, PeftAdapterMixin):  # type: ignore[misc]
        def forward(self, latents: Tensor, *arguments: Any, **options: Any) -> Any:
            # The weights have two dtypes, and the package uses autocast only in a CUDA pipeline.
            dtype = self.patch_embedder.weight.dtype
            with torch.autocast(latents.device.type, dtype, enabled=dtype != torch.float32):
                return super().forward(latents, *arguments, **options)

        def enable_gradient_checkpointing(self) -> None:
            for block in self.blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    return TrainableTransformer


def _photo(pipeline: Any, task: Task, params: GenerationParams) -> Tensor:
    pixels: Tensor = pipeline.preprocess_image(
        params.fit(task.photo()), params.height, params.width
    )
    return pixels


def _photo_latents(pipeline: Any, photo: Tensor) -> Tensor:
    """The package samples the VAE's posterior. A fixed draw makes it depend on the photo alone."""
    latents: Tensor = pipeline.encode_image_latent(photo, torch.Generator().manual_seed(0))
    return latents


def _negative_prompt(params: GenerationParams) -> str:
    """Return the given negative prompt, or else the package's own, which the paper used."""
    from lingbot_video.pipeline_lingbot_video import DEFAULT_NEGATIVE_PROMPT

    return params.negative_prompt or str(DEFAULT_NEGATIVE_PROMPT)
