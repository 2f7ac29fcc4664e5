"""Wan 2.1 I2V, Wan 2.2 I2V A14B (two experts) and Wan 2.2 TI2V 5B."""

from functools import partial
from typing import Any, Self

import torch
from diffusers import WanImageToVideoPipeline
from torch import Tensor

from labinstruct.benchmark.task import Task
from labinstruct.models.base import Encoding
from labinstruct.models.common import decode_wan, for_each, is_second_experts, with_shift
from labinstruct.models.settings import GenerationParams, LoadingSettings
from labinstruct.video.clip import Clip


class Wan:
    lora_targets = (
        r"blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0|add_[kv]_proj)|ffn\.net\.(0\.proj|2))"
    )
    block_classes = ("WanTransformerBlock",)

    def __init__(self, pipeline: WanImageToVideoPipeline) -> None:
        self.pipeline = pipeline
        self._stock_scheduler = pipeline.scheduler
        experts = {"transformer": pipeline.transformer, "transformer_2": pipeline.transformer_2}
        self.transformers = {name: model for name, model in experts.items() if model is not None}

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
        self.pipeline.scheduler = with_shift(self._stock_scheduler, params.shift)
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
        ).frames
        return Clip.of(frames, params.fps)

    @torch.no_grad()
    def encode(self, task: Task, params: GenerationParams) -> Encoding:
        pipeline, photo = self.pipeline, params.fit(task.photo())
        device = pipeline.transformer.device
        wanted, unwanted = pipeline.encode_prompt(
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
            generator=torch.Generator(),  # this noise gives only the shape
        )
        mask = first_frame_mask[0] if first_frame_mask else torch.ones_like(noise)
        encoding = {
            "texts": wanted if unwanted is None else torch.cat([wanted, unwanted]),
            "photo": latents,
            "free": mask.expand_as(noise)[0].bool(),
        }
        if pipeline.transformer.config.image_dim is not None:
            encoding["clip"] = pipeline.encode_image(photo)
        return encoding

    def flow(self, task: Task, params: GenerationParams, encoding: Encoding) -> "WanFlow":
        return WanFlow(
            self.pipeline, with_shift(self._stock_scheduler, params.shift), params, encoding
        )


class WanFlow:
    def __init__(
        self,
        pipeline: WanImageToVideoPipeline,
        scheduler: Any,
        params: GenerationParams,
        encoding: Encoding,
    ) -> None:
        self._pipeline, self._shot = pipeline, params
        device, dtype = pipeline.transformer.device, pipeline.transformer.dtype
        scheduler.set_timesteps(params.steps, device=device)
        self.sigmas: list[float] = scheduler.sigmas.tolist()
        self._timesteps = scheduler.timesteps

        self._texts = encoding["texts"].to(device, dtype).split(1)
        self._clip_features = encoding["clip"].to(device, dtype) if "clip" in encoding else None
        self._photo_latents = encoding["photo"].to(device)
        self.latent_mask = encoding["free"].to(device)
        # The 5B model holds latent frame 0 at the photo. The others get it in extra channels.
        self._holds_first_frame = pipeline.config.expand_timesteps

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        timestep = self._timesteps[step]
        expert = self._expert(timestep)

        if self._holds_first_frame:
            inputs = self._with_first_frame(latents)
            timestep = (
                self.latent_mask[0, :, ::2, ::2] * timestep
            ).flatten()  # one per 2 x 2 patch
        else:
            inputs = torch.cat([latents, for_each(latents, self._photo_latents)], dim=1)
        features = self._clip_features
        predict = partial(
            expert,
            hidden_states=inputs.to(self._texts[0].dtype),
            timestep=for_each(latents, timestep[None]),
            encoder_hidden_states_image=None if features is None else for_each(latents, features),
        )
        wanted, *unwanted = (
            predict(encoder_hidden_states=for_each(latents, text)).sample for text in self._texts
        )
        velocity: Tensor = wanted.float()
        if unwanted:
            velocity = torch.lerp(unwanted[0].float(), velocity, self._shot.guidance)
        return velocity

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Clip]:
        if self._holds_first_frame:
            latents = self._with_first_frame(latents)
        return [Clip.of(video, self._shot.fps) for video in decode_wan(self._pipeline.vae, latents)]

    def _with_first_frame(self, latents: Tensor) -> Tensor:
        return torch.where(self.latent_mask, latents, self._photo_latents)

    def _expert(self, timestep: Tensor) -> Any:
        pipeline = self._pipeline
        late = is_second_experts(timestep, pipeline.scheduler, pipeline.config.boundary_ratio)
        return pipeline.transformer_2 if late else pipeline.transformer
