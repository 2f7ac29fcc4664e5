"""LTX 2.3, which denoises a soundtrack together with the video."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from diffusers import LTX2ImageToVideoPipeline
from diffusers.pipelines.ltx2.pipeline_ltx2_image2video import calculate_shift, rescale_noise_cfg
from diffusers.pipelines.ltx2.utils import apply_image_conditioning_crf, resolve_default_image_crf
from einops import pack, rearrange, unpack
from PIL import Image
from torch import Tensor

from labinstruct.benchmark.task import Task
from labinstruct.models.base import Encoding
from labinstruct.models.common import for_each, with_shift
from labinstruct.models.settings import GenerationParams, LoadingSettings
from labinstruct.video.clip import Clip

SKIPPED_BLOCKS = [28]
TEXT_INPUTS = {
    "encoder_hidden_states": "for_video",
    "audio_encoder_hidden_states": "for_sound",
    "encoder_attention_mask": "mask",
    "audio_encoder_attention_mask": "mask",
}


@dataclass(frozen=True)
class Guidance:
    """All of LTX's kinds, at the pipeline's defaults, or none of them at a guidance of 1."""

    video: float = 1
    audio: float = 1
    skipping: float = 0
    isolation: float = 1
    rescale: float = 0

    @classmethod
    def of(cls, params: GenerationParams) -> Self:
        if params.guidance <= 1:
            return cls()
        return cls(params.guidance, audio=7, skipping=1, isolation=3, rescale=0.7)

    def stock_arguments(self) -> dict[str, Any]:
        alike = {
            "stg_scale": self.skipping,
            "modality_scale": self.isolation,
            "guidance_rescale": self.rescale,
        }
        video = {"guidance_scale": self.video, **alike}
        audio = {"guidance_scale": self.audio, **alike}
        return video | {f"audio_{key}": value for key, value in audio.items()}

    def apply(self, scale: float, predictions: list[Tensor]) -> Tensor:
        """To one track's predicted data: the plain one, then those to steer away from."""
        plain, *worse = predictions
        if not worse:
            return plain
        weights = (scale - 1, self.skipping, self.isolation - 1)
        guided = plain + sum(w * (plain - each) for w, each in zip(weights, worse, strict=True))
        rescaled: Tensor = rescale_noise_cfg(guided, plain, self.rescale)
        return rescaled


class Ltx:
    lora_targets = r"transformer_blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0)|ff\.net\.(0\.proj|2))"
    block_classes = ("LTX2VideoTransformerBlock",)

    def __init__(self, pipeline: LTX2ImageToVideoPipeline) -> None:
        self.pipeline = pipeline
        self.transformers = {"transformer": pipeline.transformer}
        self._stock_scheduler = pipeline.scheduler

    @classmethod
    def load(cls, name: str, dtype: torch.dtype, loading: LoadingSettings) -> Self:
        # The pipeline gives the VAE the photo in the text's dtype, so it cannot be float32 alone.
        pipeline = LTX2ImageToVideoPipeline.from_pretrained(
            name, revision=loading.revision, dtype=dtype, use_safetensors=True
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
            frame_rate=params.fps,
            num_inference_steps=params.steps,
            max_sequence_length=params.text_tokens,
            generator=torch.Generator().manual_seed(seed),
            output_type="np",
            spatio_temporal_guidance_blocks=SKIPPED_BLOCKS,
            **Guidance.of(params).stock_arguments(),
        ).frames
        return Clip.of(frames, params.fps)

    @torch.no_grad()
    def encode(self, task: Task, params: GenerationParams) -> Encoding:
        texts = [task.instruction, params.negative_prompt][: 2 if params.guidance > 1 else 1]
        parts = zip(*(self._encode_text(text, params) for text in texts), strict=True)
        for_video, for_sound, mask = map(torch.cat, parts)
        photo = self._encode_photo(params.fit(task.photo()))
        return {"for_video": for_video, "for_sound": for_sound, "mask": mask, "photo": photo}

    def flow(self, task: Task, params: GenerationParams, encoding: Encoding) -> "LtxFlow":
        return LtxFlow(
            self.pipeline, with_shift(self._stock_scheduler, params.shift), params, encoding
        )

    def _encode_text(self, text: str, params: GenerationParams) -> Any:
        features, mask, *_ = self.pipeline.encode_prompt(
            text, do_classifier_free_guidance=False, max_sequence_length=params.text_tokens
        )
        return self.pipeline.connectors(features, mask)

    def _encode_photo(self, photo: Image.Image) -> Tensor:
        pipeline, vae = self.pipeline, self.pipeline.vae
        # The model learnt from compressed frames, so the pipeline compresses the photo.
        crf = resolve_default_image_crf(pipeline.text_encoder)
        photo = Image.fromarray(apply_image_conditioning_crf(np.array(photo), crf))
        pixels = pipeline.video_processor.preprocess(photo).to(
            pipeline.transformer.device, vae.dtype
        )
        raw = vae.encode(pixels[:, :, None]).latent_dist.mode().float()
        latents: Tensor = pipeline._normalize_latents(raw, vae.latents_mean, vae.latents_std)
        return latents


class LtxFlow:
    """Its latents are one vector: the video's, and then the soundtrack's."""

    def __init__(
        self,
        pipeline: LTX2ImageToVideoPipeline,
        scheduler: Any,
        params: GenerationParams,
        encoding: Encoding,
    ) -> None:
        self._pipeline, self._shot, self._guidance = pipeline, params, Guidance.of(params)
        device = pipeline.transformer.device
        self._photo_latents = encoding["photo"].to(device)
        wanted, *unwanted = (
            {name: encoding[key][row, None].to(device) for name, key in TEXT_INPUTS.items()}
            for row in range(len(encoding["mask"]))
        )
        self._passes: list[tuple[dict[str, Tensor], dict[str, Any]]] = [(wanted, {})]
        if unwanted:
            self._passes += [
                (unwanted[0], {}),
                (wanted, {"spatio_temporal_guidance_blocks": SKIPPED_BLOCKS}),
                (wanted, {"isolate_modalities": True}),
            ]

        channels, _, height, width = self._photo_latents.shape[1:]
        frames = (params.frames - 1) // pipeline.vae_temporal_compression_ratio + 1
        self._generated = torch.ones(channels, frames, height, width, dtype=torch.bool).to(device)
        self._generated[:, 0] = False
        sound = torch.zeros(self._sound_shape(), dtype=torch.bool, device=device)
        self.latent_mask, self._shapes = pack([self._generated, sound], "*")

        config = scheduler.config
        anchors = (config.base_image_seq_len, config.max_image_seq_len)
        mu = calculate_shift(frames * height * width, *anchors, config.base_shift, config.max_shift)
        even = np.linspace(1, 1 / params.steps, params.steps)
        scheduler.set_timesteps(sigmas=even, mu=mu, device=device)
        self.sigmas: list[float] = scheduler.sigmas.tolist()
        self._timesteps = scheduler.timesteps

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        video, sound = self._tracks(latents)
        outputs = [self._predict(video, sound, step, *each) for each in self._passes]
        sigma, guidance = self.sigmas[step], self._guidance
        data = [
            guidance.apply(guidance.video, [video - sigma * output for output, _ in outputs]),
            guidance.apply(guidance.audio, [sound - sigma * output for _, output in outputs]),
        ]
        return (pack([video, sound], "b *")[0] - pack(data, "b *")[0]) / sigma

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Clip]:
        vae = self._pipeline.vae
        video = self._pipeline._denormalize_latents(
            self._tracks(latents)[0], vae.latents_mean, vae.latents_std, vae.config.scaling_factor
        ).to(vae.dtype)
        timestep = video.new_zeros(len(video)) if vae.config.timestep_conditioning else None
        pixels = vae.decode(video, timestep).sample
        videos = self._pipeline.video_processor.postprocess_video(pixels, "np")
        return [Clip.of(frames, self._shot.fps) for frames in videos]

    def _tracks(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        video, sound = unpack(latents, self._shapes, "b *")
        return torch.where(self._generated, video, self._photo_latents), sound

    def _predict(
        self, video: Tensor, sound: Tensor, step: int, text: dict[str, Tensor], flaw: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        dtype = text["encoder_hidden_states"].dtype
        timestep = self._timesteps[step].expand(len(video))
        frames, height, width = video.shape[2:]
        output = self._pipeline.transformer(
            hidden_states=rearrange(video, "b c t h w -> b (t h w) c").to(dtype),
            audio_hidden_states=rearrange(sound, "b c t mel -> b t (c mel)").to(dtype),
            timestep=timestep[:, None] * self._generated[0].flatten(),
            audio_timestep=timestep,
            sigma=timestep,
            use_cross_timestep=True,
            num_frames=frames,
            height=height,
            width=width,
            fps=self._shot.fps,
            audio_num_frames=sound.shape[2],
            **{name: for_each(video, tensor) for name, tensor in text.items()},
            **flaw,
        )
        return (
            rearrange(output.sample.float(), "b (t h w) c -> b c t h w", h=height, w=width),
            rearrange(output.audio_sample.float(), "b t (c mel) -> b c t mel", c=sound.shape[1]),
        )

    def _sound_shape(self) -> tuple[int, int, int]:
        vae = self._pipeline.audio_vae
        rate = vae.config.sample_rate / vae.config.mel_hop_length / vae.temporal_compression_ratio
        length = round(self._shot.frames / self._shot.fps * rate)
        return vae.config.latent_channels, length, vae.config.mel_bins // vae.mel_compression_ratio
