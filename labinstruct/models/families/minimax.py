"""MiniMax H3: a modular pipeline that denoises a soundtrack together with the video."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from diffusers import MiniMaxH3ModularPipeline
from diffusers.modular_pipelines import PipelineState
from diffusers.modular_pipelines.minimax_h3 import before_denoise, decoders, encoders
from einops import pack, rearrange, unpack
from torch import Tensor

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.models.base import Encoding, ModelSpec, ReadConfig
from labinstruct.models.common import expand_batch
from labinstruct.models.hub import is_folder
from labinstruct.models.settings import (
    FrameCounts,
    GenerationParams,
    GenerationSettings,
    LoadingSettings,
)
from labinstruct.models.sizes import short_side_480
from labinstruct.video.clip import Clip

USAGE = """\
import torch
from diffusers import ModularPipeline

{% include "setup" %}
pipeline = ModularPipeline.from_pretrained(model, revision=revision, workflow="fl2va")
pipeline.load_components(revision=revision, dtype=dtype)
{% include "frozen" %}
pipeline.load_lora_weights(".", weight_name=weights)
pipeline.to(device)
{% if settings.shift %}
pipeline.scheduler.set_shift({{ settings.shift }})
{% endif %}


def generate(photo, instruction, frames, seed):
    return pipeline(
{% include "arguments" %}
        num_inference_steps={{ settings.steps + 1 }},  # {{ settings.steps }} steps, \
and the final noise level
        output="videos",
    )[0]
"""
SPEC = ModelSpec(
    # The paper's 30 counts the noise levels, including the final 0.
    defaults=GenerationSettings(frames=FrameCounts(L1=124, L2=294), fps=24, steps=29, guidance=1),
    canvas=short_side_480,
    frames=range(124, 346, 17),
    side_multiple=32,
    fixed={"fps": 24, "guidance": 1},
    unused=("negative_prompt", "negative_prompt_file", "text_tokens"),
    packages={"torchvision": "torchvision"},  # for its processor
    usage=USAGE,
)
ENCODERS = (encoders.MiniMaxH3FL2VATextEncoderStep, encoders.MiniMaxH3KeyframeVaeEncoderStep)
PREPARATION = (before_denoise.MiniMaxH3PrepareLayoutStep, before_denoise.MiniMaxH3SetTimestepsStep)
LAYOUT = ["token_tags", "position_ids", "video_indices", "audio_indices", "text_indices"]
GRID, ROWS = "b c t (h p) (w q)", "b (t h w) (c p q)"


class MiniMax:
    lora_targets = r"transformer_blocks\.\d+\.(attn\.(to_[qkv]|to_out\.0)|ff\.net\.(0\.proj|2))"
    block_classes: tuple[str, ...] = ("MiniMaxH3TransformerBlock", "MiniMaxH3TokenRefinerBlock")

    def __init__(self, pipeline: MiniMaxH3ModularPipeline) -> None:
        self.pipeline = pipeline
        self.transformers = {"transformer": pipeline.transformer}

    @classmethod
    def spec(cls, read_config: ReadConfig) -> ModelSpec:
        return SPEC

    @classmethod
    def load(cls, name: str, dtype: torch.dtype, loading: LoadingSettings) -> Self:
        # Without the workflow, a second transformer of 62 GB would be loaded too.
        pipeline = MiniMaxH3ModularPipeline.from_pretrained(
            name, workflow="fl2va", revision=loading.revision
        )
        # Each component names its own repository, and would load the newest revision of it.
        own = [
            part
            for part in pipeline.pretrained_component_names
            if pipeline.get_component_spec(part).pretrained_model_name_or_path == name
        ]
        pinned = {"revision": dict.fromkeys(own, loading.revision)} if loading.revision else {}
        # A folder is known by its own files, so no component may come from elsewhere.
        local = {"pretrained_model_name_or_path": name} if is_folder(name) else {}
        pipeline.load_components(dtype=dtype, use_safetensors=True, **pinned, **local)
        if missing := pipeline.null_component_names:  # the loader only warns
            raise InputError(f"{', '.join(missing)} did not load. Copy the model again.")
        return cls(pipeline)

    def generate(self, task: Task, params: GenerationParams, seed: int) -> Clip:
        [frames] = self.pipeline(
            image=params.fit(task.photo()),
            generator=torch.Generator().manual_seed(seed),
            output_type="pt",
            output="videos",
            **self._prepare(task, params),
        )
        return Clip.of(frames, params.fps)

    def encode(self, task: Task, params: GenerationParams) -> Encoding:
        state = self._run(ENCODERS, task, params, keyframes=[params.fit(task.photo())])
        [photo] = state.condition_latents
        return {"text": state.prompt_embeds, "tags": state.text_token_tags, "photo": photo}

    def flow(self, task: Task, params: GenerationParams, encoding: Encoding) -> "MiniMaxFlow":
        state = self._run(
            PREPARATION,
            task,
            params,
            keyframe_anchors=("first",),
            prompt_embeds=encoding["text"].to(self.pipeline.transformer.device),
            text_token_tags=encoding["tags"],
            condition_latents=[encoding["photo"]],
        )
        return MiniMaxFlow(self.pipeline, state)

    @torch.no_grad()
    def encode_video(self, flow: "MiniMaxFlow", video: Tensor) -> Tensor:
        """The photo's noise and the soundtrack get no loss, and stay at their mean."""
        vae, pipeline = self.pipeline.vae, self.pipeline

        def per_channel(values: Sequence[float]) -> Tensor:
            return rearrange(video.new_tensor(values), "c -> c 1 1 1")

        mean, std = per_channel(pipeline.pixel_mean), per_channel(pipeline.pixel_std)
        pixels = (video / 2 + 0.5 - mean) / std
        raw = vae.encode(pixels).latent_dist.mode().float()
        latents = (raw - per_channel(vae.config.latents_mean)) / per_channel(vae.config.latents_std)
        return flow.around(latents)

    def _run(
        self, blocks: Sequence[Any], task: Task, params: GenerationParams, **inputs: Any
    ) -> PipelineState:
        state = PipelineState(self._prepare(task, params) | inputs)
        for block in blocks:
            block()(self.pipeline, state)
        return state

    def _prepare(self, task: Task, params: GenerationParams) -> dict[str, Any]:
        """Set the scheduler's shift, and return the pipeline's inputs."""
        scheduler = self.pipeline.scheduler
        scheduler.set_shift(params.shift or scheduler.config.shift)
        return {
            "prompt": task.instruction,
            "height": params.height,
            "width": params.width,
            "num_frames": params.frames,
            "num_inference_steps": params.steps + 1,  # it counts the final noise level, 0
        }


class MiniMaxFlow:
    """Latents are [B, N]: three flattened tensors, one after the other.

    They are the noise that augments the photo [C, 1, H, W], the video [C, T, H, W] and the audio
    [rows, C]. The audio has its own schedule, with a smaller shift. A shift multiplies the ratio
    of noise to data, so the audio, scaled by the ratio of the shifts, follows the video's
    schedule. The latents hold this scaled audio, so that the sampler needs only one sigma.
    """

    def __init__(self, pipeline: MiniMaxH3ModularPipeline, state: PipelineState) -> None:
        self._pipeline, self._state = pipeline, state
        self.sigmas: list[float] = pipeline.scheduler.sigmas.tolist()
        self._audio_sigmas: list[float] = pipeline.audio_scheduler.sigmas.tolist()
        self._audio_scale = pipeline.scheduler.shift / pipeline.audio_scheduler.shift

        self._photo_latents = state.condition_latents[0].to(pipeline.transformer.device)
        channels, _, height, width = photo_shape = self._photo_latents.shape[1:]
        audio_rows = state.num_audio_latents * pipeline.audio_channels
        parts = [
            torch.zeros(photo_shape),
            torch.ones(channels, state.num_latent_frames, height, width),
            torch.zeros(audio_rows, pipeline.audio_latent_channels),
        ]
        mask, self._shapes = pack(parts, "*")
        self.latent_mask = mask.to(self._photo_latents.device, torch.bool)

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        photo_noise, video, scaled_audio = unpack(latents, self._shapes, "b *")
        sigma, audio_sigma = self.sigmas[step], self._audio_sigmas[step]
        photo = torch.lerp(photo_noise, self._photo_latents, self._pipeline.keyframe_noise_aug)
        audio = scaled_audio * (audio_sigma / sigma)
        # The model predicts data minus noise.
        video_pred, audio_pred = self._predict(torch.cat([photo, video], dim=2), audio, step)
        scaled_data = self._audio_scale * (audio + audio_sigma * audio_pred)
        parts = [
            torch.zeros_like(photo),
            -video_pred[:, :, 1:],
            (scaled_audio - scaled_data) / sigma,
        ]
        return pack(parts, "b *")[0]

    def decode(self, latents: Tensor) -> list[Clip]:
        _, video, _ = unpack(latents, self._shapes, "b *")
        state = PipelineState({"latents": video, "output_type": "pt"})
        decoders.MiniMaxH3VideoDecodeStep()(self._pipeline, state)
        return [Clip.of(frames, self._pipeline.fps) for frames in state.videos]

    def around(self, video: Tensor) -> Tensor:
        """Put zeros around one video's latents, in the place of the other two tensors."""
        photo, _, audio = (video.new_zeros(1, *shape) for shape in self._shapes)
        return pack([photo, video, audio], "b *")[0]

    def _predict(self, video: Tensor, audio: Tensor, step: int) -> tuple[Tensor, Tensor]:
        _, p, q = self._pipeline.patch_size
        sizes = {"p": p, "q": q, "h": video.shape[3] // p, "w": video.shape[4] // q}
        timesteps, timestep_of_each_row = self._state.row_timestep_plan[step]
        output = self._pipeline.transformer(
            hidden_states=rearrange(video, f"{GRID} -> {ROWS}", **sizes),
            audio_hidden_states=audio,
            encoder_hidden_states=expand_batch(video, self._state.prompt_embeds),
            timestep=timesteps,
            timestep_indices=timestep_of_each_row,
            **self._state.get(LAYOUT),
        )
        video_pred = rearrange(output.sample.float(), f"{ROWS} -> {GRID}", **sizes)
        return video_pred, output.audio_sample.float()
