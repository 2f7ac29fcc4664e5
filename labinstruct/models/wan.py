"""Wan 2.1 I2V, Wan 2.2 I2V A14B (two experts) and Wan 2.2 TI2V 5B."""

from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import WanImageToVideoPipeline
from einops import rearrange
from peft import get_peft_model_state_dict
from torch import Tensor

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.models.adapter_files import WEIGHTS, adapter_file
from labinstruct.models.generation import Shot
from labinstruct.video.clip import Clip


class Wan:
    lora_targets = (
        r"blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0|add_[kv]_proj)|ffn\.net\.(0\.proj|2))"
    )

    def __init__(self, pipeline: WanImageToVideoPipeline) -> None:
        pipeline.set_progress_bar_config(disable=True)
        self.pipeline = pipeline
        self._stock_scheduler = pipeline.scheduler
        experts = {"transformer": pipeline.transformer, "transformer_2": pipeline.transformer_2}
        self.transformers = {name: model for name, model in experts.items() if model is not None}

    @classmethod
    def load(cls, name: str, device: torch.device, dtype: torch.dtype) -> Self:
        # The class is named because the 5B model is saved as a text-to-video pipeline.
        pipeline = WanImageToVideoPipeline.from_pretrained(
            name, dtype={"default": dtype, "vae": torch.float32}, use_safetensors=True
        )
        return cls(pipeline.to(device))

    def generate(self, task: Task, shot: Shot, seed: int) -> Clip:
        self.pipeline.scheduler = self._scheduler(shot)
        [frames] = self.pipeline(
            image=shot.fit(task.photo()),
            prompt=task.instruction,
            negative_prompt=shot.negative_prompt,
            height=shot.height,
            width=shot.width,
            num_frames=shot.frames,
            num_inference_steps=shot.steps,
            guidance_scale=shot.guidance,
            max_sequence_length=shot.text_tokens,
            generator=torch.Generator().manual_seed(seed),
        ).frames
        return Clip.of(frames, shot.fps)

    def flow(self, task: Task, shot: Shot) -> "WanFlow":
        return WanFlow(self.pipeline, self._scheduler(shot), task, shot)

    def save_adapter(self, folder: Path) -> None:
        for name, transformer in self.transformers.items():
            self.pipeline.save_lora_weights(
                adapter_file(folder, name).parent,
                transformer_lora_layers=get_peft_model_state_dict(transformer),
                # Without it, a loader takes alpha to be the rank.
                transformer_lora_adapter_metadata=transformer.peft_config["default"].to_dict(),
            )

    def load_adapter(self, folder: Path) -> None:
        for name, transformer in self.transformers.items():
            file = adapter_file(folder, name)
            if not file.exists():
                raise InputError(f"{file} is missing: this model needs an adapter for each expert.")
            self.pipeline.load_lora_weights(
                str(file.parent),
                weight_name=WEIGHTS,
                adapter_name="default",
                load_into_transformer_2=name == "transformer_2",
            )
            # The stock loader only warns of weights that it drops, even if it drops them all.
            saved = self.pipeline.lora_state_dict(str(file.parent), weight_name=WEIGHTS)
            has_adapter = getattr(transformer, "peft_config", None)
            loaded = get_peft_model_state_dict(transformer) if has_adapter else {}
            if dropped := saved.keys() - {f"transformer.{key}" for key in loaded}:
                raise InputError(f"{len(dropped)} weights fit nowhere, such as {min(dropped)}.")

    def _scheduler(self, shot: Shot) -> Any:
        config = self._stock_scheduler.config
        key = "flow_shift" if "flow_shift" in config else "shift"
        return self._stock_scheduler.from_config(config, **{key: shot.shift or config[key]})


class WanFlow:
    @torch.no_grad()
    def __init__(
        self, pipeline: WanImageToVideoPipeline, scheduler: Any, task: Task, shot: Shot
    ) -> None:
        self._pipeline, self._shot = pipeline, shot
        device, dtype = pipeline.transformer.device, pipeline.transformer.dtype
        scheduler.set_timesteps(shot.steps, device=device)
        self.sigmas: list[float] = scheduler.sigmas.tolist()
        self._timesteps = scheduler.timesteps

        texts = pipeline.encode_prompt(
            task.instruction,
            shot.negative_prompt,
            do_classifier_free_guidance=shot.guidance > 1,
            max_sequence_length=shot.text_tokens,
        )
        self._texts = [text.to(dtype) for text in texts if text is not None]
        photo = shot.fit(task.photo())
        uses_clip = pipeline.transformer.config.image_dim is not None
        self._clip_features = pipeline.encode_image(photo).to(dtype) if uses_clip else None

        noise, self._photo_latents, *first_frame_mask = pipeline.prepare_latents(
            pipeline.video_processor.preprocess(photo, shot.height, shot.width).to(device),
            batch_size=1,
            num_channels_latents=pipeline.vae.config.z_dim,
            height=shot.height,
            width=shot.width,
            num_frames=shot.frames,
            dtype=torch.float32,
            device=device,
            generator=torch.Generator(),  # this noise gives only the shape
        )
        # The 5B model holds latent frame 0 at the photo. The others get it in extra channels.
        self._holds_first_frame = bool(first_frame_mask)
        mask = first_frame_mask[0] if first_frame_mask else torch.ones_like(noise)
        self.free: Tensor = mask.expand_as(noise)[0].bool()

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        timestep = self._timesteps[step]
        expert = self._expert(timestep)

        def for_each(shared: Tensor) -> Tensor:
            return shared.expand(len(latents), *shared.shape[1:])

        if self._holds_first_frame:
            inputs = self._with_first_frame(latents)
            timestep = (self.free[0, :, ::2, ::2] * timestep).flatten()  # one per 2 x 2 patch
        else:
            inputs = torch.cat([latents, for_each(self._photo_latents)], dim=1)
        features = self._clip_features
        predict = partial(
            expert,
            hidden_states=inputs.to(self._texts[0].dtype),
            timestep=for_each(timestep[None]),
            encoder_hidden_states_image=None if features is None else for_each(features),
        )
        wanted, *unwanted = (predict(encoder_hidden_states=for_each(t)).sample for t in self._texts)
        velocity: Tensor = wanted.float()
        if unwanted:
            velocity = torch.lerp(unwanted[0].float(), velocity, self._shot.guidance)
        return velocity

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Clip]:
        vae = self._pipeline.vae
        if self._holds_first_frame:
            latents = self._with_first_frame(latents)
        mean, std = (
            rearrange(latents.new_tensor(values), "c -> c 1 1 1")
            for values in (vae.config.latents_mean, vae.config.latents_std)
        )
        videos = vae.decode(latents * std + mean).sample / 2 + 0.5
        return [Clip.of(v, self._shot.fps) for v in rearrange(videos, "b c t h w -> b t h w c")]

    def _with_first_frame(self, latents: Tensor) -> Tensor:
        return torch.where(self.free, latents, self._photo_latents)

    def _expert(self, timestep: Tensor) -> Any:
        pipeline = self._pipeline
        ratio = pipeline.config.boundary_ratio
        late = (
            ratio is not None and timestep < ratio * pipeline.scheduler.config.num_train_timesteps
        )
        return pipeline.transformer_2 if late else pipeline.transformer
