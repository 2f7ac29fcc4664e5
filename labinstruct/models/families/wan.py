"""Wan 2.1 I2V, Wan 2.2 I2V A14B (two experts) and Wan 2.2 TI2V 5B."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import diffusers
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanImageToVideoPipeline
from diffusers.pipelines.wan.pipeline_wan_i2v import prompt_clean
from torch import Tensor

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.models.base import Encoding, ModelSpec, ReadConfig
from labinstruct.models.common import decode_wan, encode_wan, expand_batch, with_shift
from labinstruct.models.negative_prompts import Published
from labinstruct.models.settings import (
    MAX_FRAMES,
    FrameCounts,
    GenerationParams,
    GenerationSettings,
    LoadingSettings,
)
from labinstruct.models.sizes import Size
from labinstruct.video.clip import Clip

USAGE = """\
{% if settings.solver %}
from functools import partial

{% endif %}
import torch
{% if settings.solver %}
from diffusers import FlowMatchEulerDiscreteScheduler
{% endif %}
from diffusers import WanImageToVideoPipeline

{% include "setup" %}
pipeline = WanImageToVideoPipeline.from_pretrained(
    model, revision=revision, dtype={"default": dtype, "vae": torch.float32}
).to(device)
{% include "frozen" %}
pipeline.load_lora_weights(".", weight_name=weights)
{% if two_experts %}
pipeline.load_lora_weights("transformer_2", weight_name=weights, load_into_transformer_2=True)
{% endif %}
{% if settings.solver %}
pipeline.scheduler = FlowMatchEulerDiscreteScheduler(shift={{ settings.shift or 1 }})
levels = [1 - step / {{ settings.steps }} for step in range({{ settings.steps }})]
pipeline.scheduler.set_timesteps = partial(pipeline.scheduler.set_timesteps, sigmas=levels)
{% else %}
{% include "shift" %}
{% endif %}


def generate(photo, instruction, frames, seed):
    return pipeline(
{% include "arguments" %}
        num_inference_steps={{ settings.steps }},
        guidance_scale={{ settings.guidance }},
        negative_prompt={{ (settings.negative_prompt or "") | pprint }},
        max_sequence_length={{ settings.text_tokens or 512 }},
    ).frames[0]
"""


def _native_5b_canvas(photo: Size, multiple: int) -> Size:
    width, height = photo
    return (1280, 704) if width >= height else (704, 1280)


def _scheduler(default: Any, video: GenerationParams | GenerationSettings) -> Any:
    if not video.solver:
        return with_shift(default, video.shift)
    # Left to itself, this scheduler ends near 0, and four steps would get 1000, 909, 716 and 24.
    steps, euler = video.steps or 1, FlowMatchEulerDiscreteScheduler(shift=video.shift or 1)
    levels = [1 - step / steps for step in range(steps)]
    euler.set_timesteps = partial(euler.set_timesteps, sigmas=levels)
    return euler


def _is_low_noise(timestep: Tensor, scheduler: Any, boundary_ratio: float | None) -> bool:
    """Whether diffusers gives this step to the second expert, `transformer_2`."""
    if boundary_ratio is None:
        return False
    return bool(timestep < boundary_ratio * scheduler.config.num_train_timesteps)


def _second_expert_start(read_config: ReadConfig, settings: GenerationSettings) -> int:
    ratio = read_config("model_index.json").get("boundary_ratio")
    config = read_config("scheduler/scheduler_config.json")
    scheduler = _scheduler(getattr(diffusers, config["_class_name"]).from_config(config), settings)
    scheduler.set_timesteps(settings.steps)
    return sum(not _is_low_noise(timestep, scheduler, ratio) for timestep in scheduler.timesteps)


SPEC = ModelSpec(
    defaults=GenerationSettings(
        frames=FrameCounts(L1=65, L2=193), fps=16, steps=30, guidance=5, shift=5
    ),
    frames=range(1, MAX_FRAMES + 1, 4),
    side_multiple=16,
    supported_sizes=((832, 480), (1280, 720)),
    negative_prompt=Published(
        "Wan-Video/Wan2.2/raw/42bf4cfaa384bc21833865abc2f9e6c0e67233dc/wan/configs/shared_config.py",
        "ce96e0324e4b54ce4b6e867f669ca520952e1a34cc116543516b1897f0d3c47e",
        characters=137,
        pattern="sample_neg_prompt = '(.*)'",
    ),
    solvers=("euler",),
    usage=USAGE,
    clean_text=prompt_clean,
    min_guidance=1,
    second_expert_start=_second_expert_start,
)
# Wan 2.1's attention treats the last 512 tokens as text, and the rest as the photo.
SPEC_2_1 = replace(SPEC, fixed={"text_tokens": 512})
# The paper did not run the 5B model. It gets the same 4 and 12 seconds, at its own size and rate.
SPEC_5B = replace(
    SPEC,
    defaults=GenerationSettings(frames=FrameCounts(L1=97, L2=289), fps=24).over(SPEC.defaults),
    canvas=_native_5b_canvas,
    frames=range(5, MAX_FRAMES + 1, 4),
    side_multiple=32,
    supported_sizes=((1280, 704),),
)


class Wan:
    lora_targets = (
        r"blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0|add_[kv]_proj)|ffn\.net\.(0\.proj|2))"
    )
    block_classes: tuple[str, ...] = ("WanTransformerBlock",)

    def __init__(self, pipeline: WanImageToVideoPipeline) -> None:
        self.pipeline = pipeline
        self._default_scheduler = pipeline.scheduler
        experts = {"transformer": pipeline.transformer, "transformer_2": pipeline.transformer_2}
        self.transformers = {name: model for name, model in experts.items() if model is not None}

    @classmethod
    def spec(cls, read_config: ReadConfig) -> ModelSpec:
        index, transformer = read_config("model_index.json"), read_config("transformer/config.json")
        if index.get("expand_timesteps"):
            spec = SPEC_5B
        elif transformer.get("in_channels") == transformer.get("out_channels"):
            raise InputError("it is a text-to-video model. Use an I2V or TI2V one.")
        elif transformer.get("image_dim"):
            spec = SPEC_2_1
        else:
            spec = SPEC
        # The index lists an absent component as [null, null], or not at all.
        return replace(spec, two_experts=any(index.get("transformer_2") or []))

    @classmethod
    def load(cls, name: str, dtype: torch.dtype, loading: LoadingSettings) -> Self:
        # The class is named because the 5B model is saved as a text-to-video pipeline.
        pipeline = WanImageToVideoPipeline.from_pretrained(
            name,
            revision=loading.revision,
            dtype={"default": dtype, "vae": torch.float32},
            use_safetensors=True,
        )
        return cls(pipeline)

    def generate(self, task: Task, params: GenerationParams, seed: int) -> Clip:
        self.pipeline.scheduler = _scheduler(self._default_scheduler, params)
        [frames] = self.pipeline(
            image=params.fit(task.photo()),
            prompt=task.instruction,
            negative_prompt=params.negative_prompt,
            height=params.height,
            width=params.width,
            num_frames=params.frames,
            num_inference_steps=params.steps,
            guidance_scale=params.guidance,
            max_sequence_length=params.text_tokens,
            generator=torch.Generator().manual_seed(seed),
            output_type="pt",
        ).frames
        return Clip.of(frames, params.fps)

    @torch.no_grad()
    def encode(self, task: Task, params: GenerationParams) -> Encoding:
        pipeline, photo = self.pipeline, params.fit(task.photo())
        device = pipeline.transformer.device
        cond, uncond = pipeline.encode_prompt(
            task.instruction,
            params.negative_prompt,
            do_classifier_free_guidance=params.guidance > 1,
            max_sequence_length=params.text_tokens,
        )
        noise, latents, *first_frame_mask = pipeline.prepare_latents(
            pipeline.video_processor.preprocess(photo, params.height, params.width).to(device),
            batch_size=1,
            num_channels_latents=pipeline.vae.config.z_dim,
            height=params.height,
            width=params.width,
            num_frames=params.frames,
            dtype=torch.float32,
            device=device,
            generator=torch.Generator(),  # only the shape of this noise is used
        )
        mask = first_frame_mask[0] if first_frame_mask else torch.ones_like(noise)
        encoding = {
            "texts": cond if uncond is None else torch.cat([cond, uncond]),  # [1 or 2, tokens, D]
            "photo": latents,
            "free": mask.expand_as(noise)[0].bool(),  # the latent mask, under its stored key
        }
        if pipeline.transformer.config.image_dim is not None:
            encoding["clip"] = pipeline.encode_image(photo)
        return encoding

    def flow(self, task: Task, params: GenerationParams, encoding: Encoding) -> "WanFlow":
        return WanFlow(self.pipeline, _scheduler(self._default_scheduler, params), params, encoding)

    def encode_video(self, flow: "WanFlow", video: Tensor) -> Tensor:
        return encode_wan(self.pipeline.vae, video)


class WanFlow:
    """Latents are [B, C, T, H, W]."""

    def __init__(
        self,
        pipeline: WanImageToVideoPipeline,
        scheduler: Any,
        params: GenerationParams,
        encoding: Encoding,
    ) -> None:
        self._pipeline, self._params = pipeline, params
        device, dtype = pipeline.transformer.device, pipeline.transformer.dtype
        scheduler.set_timesteps(params.steps, device=device)
        self.sigmas: list[float] = scheduler.sigmas.tolist()
        self._timesteps = scheduler.timesteps

        self._texts = encoding["texts"].to(device, dtype).split(1)
        self._clip_features = encoding["clip"].to(device, dtype) if "clip" in encoding else None
        self._photo_latents = encoding["photo"].to(device)
        self.latent_mask = encoding["free"].to(device)
        # The 5B model fixes latent frame 0 to the photo. The others get it in extra channels.
        self._holds_first_frame = pipeline.config.expand_timesteps

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        timestep = self._timesteps[step]
        expert = self._expert(timestep)

        if self._holds_first_frame:
            inputs = self._with_first_frame(latents)
            # [T * H/2 * W/2]: one timestep for each 2 x 2 patch, and 0 in the photo's frame.
            timestep = (self.latent_mask[0, :, ::2, ::2] * timestep).flatten()
        else:
            inputs = torch.cat([latents, expand_batch(latents, self._photo_latents)], dim=1)
        features = self._clip_features
        predict = partial(
            expert,
            hidden_states=inputs.to(self._texts[0].dtype),
            timestep=expand_batch(latents, timestep[None]),
            encoder_hidden_states_image=None
            if features is None
            else expand_batch(latents, features),
        )
        cond, *uncond = (
            predict(encoder_hidden_states=expand_batch(latents, text)).sample
            for text in self._texts
        )
        velocity: Tensor = cond.float()
        if uncond:
            velocity = torch.lerp(uncond[0].float(), velocity, self._params.guidance)
        return velocity

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Clip]:
        if self._holds_first_frame:
            latents = self._with_first_frame(latents)
        return [
            Clip.of(video, self._params.fps) for video in decode_wan(self._pipeline.vae, latents)
        ]

    def _with_first_frame(self, latents: Tensor) -> Tensor:
        return torch.where(self.latent_mask, latents, self._photo_latents)

    def _expert(self, timestep: Tensor) -> Any:
        pipeline = self._pipeline
        low_noise = _is_low_noise(timestep, pipeline.scheduler, pipeline.config.boundary_ratio)
        return pipeline.transformer_2 if low_noise else pipeline.transformer
