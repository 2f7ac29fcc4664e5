"""MiniMax H3: a modular pipeline that denoises a soundtrack together with the video."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from diffusers import MiniMaxH3ModularPipeline
from diffusers.modular_pipelines import PipelineState
from diffusers.modular_pipelines.minimax_h3 import before_denoise, decoders, encoders
from einops import pack, rearrange, unpack
from torch import Tensor

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.models.base import Encoding
from labinstruct.models.common import for_each
from labinstruct.models.settings import GenerationParams, LoadingSettings
from labinstruct.video.clip import Clip

ENCODERS = (encoders.MiniMaxH3FL2VATextEncoderStep, encoders.MiniMaxH3KeyframeVaeEncoderStep)
PREPARATION = (before_denoise.MiniMaxH3PrepareLayoutStep, before_denoise.MiniMaxH3SetTimestepsStep)
LAYOUT = ["token_tags", "position_ids", "video_indices", "audio_indices", "text_indices"]
GRID, ROWS = "b c t (h p) (w q)", "b (t h w) (c p q)"


class MiniMax:
    lora_targets = r"transformer_blocks\.\d+\.(attn\.(to_[qkv]|to_out\.0)|ff\.net\.(0\.proj|2))"
    block_classes = ("MiniMaxH3TransformerBlock", "MiniMaxH3TokenRefinerBlock")

    def __init__(self, pipeline: MiniMaxH3ModularPipeline) -> None:
        self.pipeline = pipeline
        self.transformers = {"transformer": pipeline.transformer}

    @classmethod
    def load(cls, name: str, dtype: torch.dtype, loading: LoadingSettings) -> Self:
        # Without the workflow, a second transformer of 62 GB would be loaded too.
        pipeline = MiniMaxH3ModularPipeline.from_pretrained(
            name, workflow="fl2va", revision=loading.revision
        )
        # Each part names its own repository, and would take that one's newest revision.
        own = [
            part
            for part in pipeline.pretrained_component_names
            if pipeline.get_component_spec(part).pretrained_model_name_or_path == name
        ]
        pinned = {"revision": dict.fromkeys(own, loading.revision)} if loading.revision else {}
        pipeline.load_components(dtype=dtype, use_safetensors=True, **pinned)
        if missing := pipeline.null_component_names:  # the loader only warns
            raise InputError(f"{', '.join(missing)} did not load. Copy the model again.")
        return cls(pipeline)

    def generate(self, task: Task, params: GenerationParams, seed: int) -> Clip:
        [frames] = self.pipeline(
            image=params.fit(task.photo()),
            generator=torch.Generator().manual_seed(seed),
            output_type="np",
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

    def _run(
        self, blocks: Sequence[Any], task: Task, params: GenerationParams, **inputs: Any
    ) -> PipelineState:
        state = PipelineState(self._prepare(task, params) | inputs)
        for block in blocks:
            block()(self.pipeline, state)
        return state

    def _prepare(self, task: Task, params: GenerationParams) -> dict[str, Any]:
        """Set the pipeline's shift, and give its inputs."""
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
    """Its latents are one vector: the photo's trace of noise, the video, and the soundtrack.

    The soundtrack has a schedule of its own, with a smaller shift. A shift multiplies the ratio
    of noise to data, so the soundtrack times the ratio of the shifts is on the video's schedule.
    The latents hold it so, and the sampler needs to know of one sigma only.
    """

    def __init__(self, pipeline: MiniMaxH3ModularPipeline, state: PipelineState) -> None:
        self._pipeline, self._state = pipeline, state
        self.sigmas: list[float] = pipeline.scheduler.sigmas.tolist()
        self._sound_sigmas: list[float] = pipeline.audio_scheduler.sigmas.tolist()
        self._loudness = pipeline.scheduler.shift / pipeline.audio_scheduler.shift

        self._photo_latents = state.condition_latents[0].to(pipeline.transformer.device)
        channels, _, height, width = photo_shape = self._photo_latents.shape[1:]
        sound_rows = state.num_audio_latents * pipeline.audio_channels
        parts = [
            torch.zeros(photo_shape),
            torch.ones(channels, state.num_latent_frames, height, width),
            torch.zeros(sound_rows, pipeline.audio_latent_channels),
        ]
        free, self._shapes = pack(parts, "*")
        self.latent_mask = free.to(self._photo_latents.device, torch.bool)

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        photo_noise, video, loud_sound = unpack(latents, self._shapes, "b *")
        sigma, sound_sigma = self.sigmas[step], self._sound_sigmas[step]
        photo = torch.lerp(photo_noise, self._photo_latents, self._pipeline.keyframe_noise_aug)
        sound = loud_sound * (sound_sigma / sigma)
        # The model predicts data minus noise.
        to_video, to_sound = self._predict(torch.cat([photo, video], dim=2), sound, step)
        loud_data = self._loudness * (sound + sound_sigma * to_sound)
        parts = [torch.zeros_like(photo), -to_video[:, :, 1:], (loud_sound - loud_data) / sigma]
        return pack(parts, "b *")[0]

    def decode(self, latents: Tensor) -> list[Clip]:
        _, video, _ = unpack(latents, self._shapes, "b *")
        state = PipelineState({"latents": video, "output_type": "np"})
        decoders.MiniMaxH3VideoDecodeStep()(self._pipeline, state)
        return [Clip.of(frames, self._pipeline.fps) for frames in state.videos]

    def _predict(self, video: Tensor, sound: Tensor, step: int) -> tuple[Tensor, Tensor]:
        _, p, q = self._pipeline.patch_size
        sizes = {"p": p, "q": q, "h": video.shape[3] // p, "w": video.shape[4] // q}
        timesteps, timestep_of_each_row = self._state.row_timestep_plan[step]
        output = self._pipeline.transformer(
            hidden_states=rearrange(video, f"{GRID} -> {ROWS}", **sizes),
            audio_hidden_states=sound,
            encoder_hidden_states=for_each(video, self._state.prompt_embeds),
            timestep=timesteps,
            timestep_indices=timestep_of_each_row,
            **self._state.get(LAYOUT),
        )
        to_video = rearrange(output.sample.float(), f"{ROWS} -> {GRID}", **sizes)
        return to_video, output.audio_sample.float()
