"""LTX 2.3, which denoises a soundtrack together with the video."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from diffusers import LTX2ImageToVideoPipeline
from diffusers.pipelines.ltx2.pipeline_ltx2_image2video import calculate_shift, rescale_noise_cfg
from diffusers.pipelines.ltx2.utils import (
    DEFAULT_NEGATIVE_PROMPT,
    apply_image_conditioning_crf,
    resolve_default_image_crf,
)
from einops import pack, rearrange, unpack
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from labinstruct.data.task import Task
from labinstruct.models.base import Encoding, ModelSpec, ReadConfig
from labinstruct.models.common import expand_batch, with_shift
from labinstruct.models.settings import (
    MAX_FRAMES,
    FrameCounts,
    GenerationParams,
    GenerationSettings,
    LoadingSettings,
)
from labinstruct.models.sizes import Size, scaled
from labinstruct.video.clip import Clip

USAGE = """\
import torch
from diffusers import LTX2ImageToVideoPipeline

{% include "setup" %}
pipeline = LTX2ImageToVideoPipeline.from_pretrained(model, revision=revision, dtype=dtype)\
.to(device)
{% include "frozen" %}
pipeline.load_lora_weights(".", weight_name=weights)
{% include "shift" %}


def generate(photo, instruction, frames, seed):
    return pipeline(
{% include "arguments" %}
        frame_rate={{ settings.fps }},
        num_inference_steps={{ settings.steps }},
        max_sequence_length={{ settings.text_tokens }},
{% if settings.guidance > 1 %}
        guidance_scale={{ settings.guidance }},
        negative_prompt={{ (settings.negative_prompt or "") | pprint }},
{% else %}
{% for track in ("", "audio_") %}
        {{ track }}guidance_scale=1,
        {{ track }}stg_scale=0,
        {{ track }}modality_scale=1,
        {{ track }}guidance_rescale=0,
{% endfor %}
{% endif %}
    ).frames[0]
"""


def _canvas(photo: Size, multiple: int) -> Size:
    """832 wide, or 448 high for a portrait photo. The paper's first stage ran at half of that."""
    width, height = photo
    return scaled(photo, 832 / width if width >= height else 448 / height, 2 * multiple)


SPEC = ModelSpec(
    defaults=GenerationSettings(
        frames=FrameCounts(L1=97, L2=289), fps=24, steps=30, guidance=3, text_tokens=1024
    ),
    canvas=_canvas,
    frames=range(9, MAX_FRAMES + 1, 8),
    side_multiple=32,
    negative_prompt=DEFAULT_NEGATIVE_PROMPT,
    token_multiple=128,  # the connectors pad the text with whole sets of 128 registers
    min_steps=2,  # the schedule of a single step is 0 / 0
    offloadable=("text_encoder", "connectors", "vae"),
    usage=USAGE,
    min_guidance=1,
    masks_attention=True,
)
# Spatio-temporal guidance (STG) steers away from a pass that skips these blocks.
SKIPPED_BLOCKS = [28]
# The transformer's arguments, each with its key in the encoding.
TEXT_INPUTS = {
    "encoder_hidden_states": "for_video",
    "audio_encoder_hidden_states": "for_sound",
    "encoder_attention_mask": "mask",
    "audio_encoder_attention_mask": "mask",
}


@dataclass(frozen=True)
class Guidance:
    """The scales of LTX's kinds of guidance: the pipeline's defaults, or all off at guidance 1."""

    video: float = 1
    audio: float = 1
    stg: float = 0
    modality: float = 1
    rescale: float = 0

    @classmethod
    def of(cls, params: GenerationParams) -> Self:
        if params.guidance <= 1:
            return cls()
        return cls(params.guidance, audio=7, stg=1, modality=3, rescale=0.7)

    def pipeline_arguments(self) -> dict[str, Any]:
        shared = {
            "stg_scale": self.stg,
            "modality_scale": self.modality,
            "guidance_rescale": self.rescale,
        }
        video = {"guidance_scale": self.video, **shared}
        audio = {"guidance_scale": self.audio, **shared}
        return video | {f"audio_{key}": value for key, value in audio.items()}

    def apply(self, scale: float, predictions: list[Tensor]) -> Tensor:
        """Guide the predicted data of the video or the audio. The conditional one comes first."""
        cond, *negatives = predictions
        if not negatives:
            return cond
        weights = (scale - 1, self.stg, self.modality - 1)
        guided = cond + sum(w * (cond - each) for w, each in zip(weights, negatives, strict=True))
        rescaled: Tensor = rescale_noise_cfg(guided, cond, self.rescale)
        return rescaled


class Ltx:
    lora_targets = r"transformer_blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0)|ff\.net\.(0\.proj|2))"
    block_classes: tuple[str, ...] = ("LTX2VideoTransformerBlock",)

    def __init__(self, pipeline: LTX2ImageToVideoPipeline) -> None:
        self.pipeline = pipeline
        self.transformers = {"transformer": pipeline.transformer}
        self._default_scheduler = pipeline.scheduler

    @classmethod
    def spec(cls, read_config: ReadConfig) -> ModelSpec:
        return SPEC

    @classmethod
    def load(cls, name: str, dtype: torch.dtype, loading: LoadingSettings) -> Self:
        # The pipeline passes the photo in the text's dtype, so the VAE cannot stay in float32.
        pipeline = LTX2ImageToVideoPipeline.from_pretrained(
            name, revision=loading.revision, dtype=dtype, use_safetensors=True
        )
        return cls(pipeline)

    def generate(self, task: Task, params: GenerationParams, seed: int) -> Clip:
        self.pipeline.scheduler = with_shift(self._default_scheduler, params.shift)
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
            output_type="pt",
            spatio_temporal_guidance_blocks=SKIPPED_BLOCKS,
            **Guidance.of(params).pipeline_arguments(),
        ).frames
        return Clip.of(frames, params.fps)

    @torch.no_grad()
    def encode(self, task: Task, params: GenerationParams) -> Encoding:
        texts = [task.instruction]
        if params.guidance > 1:
            texts.append(params.negative_prompt)
        parts = zip(*(self._encode_text(text, params) for text in texts), strict=True)
        for_video, for_sound, mask = map(torch.cat, parts)
        photo = self._encode_photo(params.fit(task.photo()))
        return {"for_video": for_video, "for_sound": for_sound, "mask": mask, "photo": photo}

    def flow(self, task: Task, params: GenerationParams, encoding: Encoding) -> "LtxFlow":
        scheduler = with_shift(self._default_scheduler, params.shift)
        return LtxFlow(self.pipeline, scheduler, params, encoding)

    def encode_video(self, flow: "LtxFlow", video: Tensor) -> Tensor:
        """The soundtrack gets no loss, and stays at the mean of its latents."""
        latents = self._encode_pixels(video).flatten(1)
        return pad(latents, (0, len(flow.latent_mask) - latents.shape[1]))

    def _encode_text(self, text: str, params: GenerationParams) -> Any:
        features, mask, *_ = self.pipeline.encode_prompt(
            text, do_classifier_free_guidance=False, max_sequence_length=params.text_tokens
        )
        return self.pipeline.connectors(features, mask)

    def _encode_photo(self, photo: Image.Image) -> Tensor:
        pipeline = self.pipeline
        # The model was trained on compressed frames, so the pipeline compresses the photo.
        crf = resolve_default_image_crf(pipeline.text_encoder)
        photo = Image.fromarray(apply_image_conditioning_crf(np.array(photo), crf))
        pixels = pipeline.video_processor.preprocess(photo).to(pipeline.transformer.device)
        return self._encode_pixels(pixels[:, :, None])

    @torch.no_grad()
    def _encode_pixels(self, video: Tensor) -> Tensor:
        pipeline, vae = self.pipeline, self.pipeline.vae
        raw = vae.encode(video.to(vae.dtype)).latent_dist.mode().float()
        latents: Tensor = pipeline._normalize_latents(raw, vae.latents_mean, vae.latents_std)
        return latents


class LtxFlow:
    """Latents are [B, N]: the video [C, T, H, W] and the audio [C, time, mel], both flattened."""

    def __init__(
        self,
        pipeline: LTX2ImageToVideoPipeline,
        scheduler: Any,
        params: GenerationParams,
        encoding: Encoding,
    ) -> None:
        self._pipeline, self._params, self._guidance = pipeline, params, Guidance.of(params)
        device = pipeline.transformer.device
        self._photo_latents = encoding["photo"].to(device)
        cond, *uncond = (
            {name: encoding[key][row, None].to(device) for name, key in TEXT_INPUTS.items()}
            for row in range(len(encoding["mask"]))
        )
        self._passes: list[tuple[dict[str, Tensor], dict[str, Any]]] = [(cond, {})]
        if uncond:
            self._passes += [
                (uncond[0], {}),
                (cond, {"spatio_temporal_guidance_blocks": SKIPPED_BLOCKS}),
                (cond, {"isolate_modalities": True}),
            ]

        channels, _, height, width = self._photo_latents.shape[1:]
        frames = (params.frames - 1) // pipeline.vae_temporal_compression_ratio + 1
        self._video_mask = torch.ones(channels, frames, height, width, dtype=torch.bool).to(device)
        self._video_mask[:, 0] = False
        audio = torch.zeros(self._audio_shape(), dtype=torch.bool, device=device)
        self.latent_mask, self._shapes = pack([self._video_mask, audio], "*")

        config = scheduler.config
        anchors = (config.base_image_seq_len, config.max_image_seq_len)
        mu = calculate_shift(frames * height * width, *anchors, config.base_shift, config.max_shift)
        even = np.linspace(1, 1 / params.steps, params.steps)
        scheduler.set_timesteps(sigmas=even, mu=mu, device=device)
        self.sigmas: list[float] = scheduler.sigmas.tolist()
        self._timesteps = scheduler.timesteps

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        video, audio = self._split(latents)
        outputs = [self._predict(video, audio, step, *each) for each in self._passes]
        sigma, guidance = self.sigmas[step], self._guidance
        data = [
            guidance.apply(guidance.video, [video - sigma * output for output, _ in outputs]),
            guidance.apply(guidance.audio, [audio - sigma * output for _, output in outputs]),
        ]
        return (pack([video, audio], "b *")[0] - pack(data, "b *")[0]) / sigma

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Clip]:
        vae = self._pipeline.vae
        video = self._pipeline._denormalize_latents(
            self._split(latents)[0], vae.latents_mean, vae.latents_std, vae.config.scaling_factor
        ).to(vae.dtype)
        timestep = video.new_zeros(len(video)) if vae.config.timestep_conditioning else None
        pixels = vae.decode(video, timestep).sample
        videos = self._pipeline.video_processor.postprocess_video(pixels, "pt")
        return [Clip.of(frames, self._params.fps) for frames in videos]

    def _split(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Split [B, N] into the video, with the photo as its frame 0, and the audio."""
        video, audio = unpack(latents, self._shapes, "b *")
        return torch.where(self._video_mask, video, self._photo_latents), audio

    def _predict(
        self,
        video: Tensor,
        audio: Tensor,
        step: int,
        text: dict[str, Tensor],
        perturbation: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        dtype = text["encoder_hidden_states"].dtype
        timestep = self._timesteps[step].expand(len(video))
        frames, height, width = video.shape[2:]
        output = self._pipeline.transformer(
            hidden_states=rearrange(video, "b c t h w -> b (t h w) c").to(dtype),
            audio_hidden_states=rearrange(audio, "b c t mel -> b t (c mel)").to(dtype),
            timestep=timestep[:, None] * self._video_mask[0].flatten(),
            audio_timestep=timestep,
            sigma=timestep,
            use_cross_timestep=True,
            num_frames=frames,
            height=height,
            width=width,
            fps=self._params.fps,
            audio_num_frames=audio.shape[2],
            **{name: expand_batch(video, tensor) for name, tensor in text.items()},
            **perturbation,
        )
        return (
            rearrange(output.sample.float(), "b (t h w) c -> b c t h w", h=height, w=width),
            rearrange(output.audio_sample.float(), "b t (c mel) -> b c t mel", c=audio.shape[1]),
        )

    def _audio_shape(self) -> tuple[int, int, int]:
        vae = self._pipeline.audio_vae
        rate = vae.config.sample_rate / vae.config.mel_hop_length / vae.temporal_compression_ratio
        length = round(self._params.frames / self._params.fps * rate)
        return vae.config.latent_channels, length, vae.config.mel_bins // vae.mel_compression_ratio
