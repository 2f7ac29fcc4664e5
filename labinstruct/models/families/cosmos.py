"""Cosmos3 Nano and Super: one transformer reads the text and denoises the video."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import torch
from diffusers import Cosmos3OmniPipeline
from torch import Tensor

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.models.base import Encoding, GenerationFailed, ModelSpec, ReadConfig
from labinstruct.models.common import decode_wan, encode_wan, with_shift
from labinstruct.models.hub import require_access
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
import torch
from diffusers import Cosmos3OmniPipeline

{% include "setup" %}
# Where the checkpoint turns NVIDIA's safety checker on, it needs: pip install cosmos_guardrail
pipeline = Cosmos3OmniPipeline.from_pretrained(
    model, revision=revision, dtype={"default": dtype, "vae": torch.float32}
).to(device)
{% include "frozen_in_transformer" %}
pipeline.transformer.load_lora_adapter(".", weight_name=weights)
{% include "shift" %}


def generate(photo, instruction, frames, seed):
    return pipeline(
{% include "arguments" %}
        fps={{ settings.fps }},
        num_inference_steps={{ settings.steps }},
        guidance_scale={{ settings.guidance }},
        negative_prompt={{ (settings.negative_prompt or "") | pprint }},
    ).video
"""
PAPER_SIZES = ((640, 640), (736, 544), (544, 736), (832, 480), (480, 832))
GUARDRAIL_WEIGHTS = ("nvidia/Cosmos-1.0-Guardrail", "face_blur_filter/Resnet50_Final.pth")


def _canvas(photo: Size, multiple: int) -> Size:
    """Of the paper's sizes, choose the one that is nearest to the photo's aspect ratio."""
    return min(PAPER_SIZES, key=lambda size: abs(size[0] / size[1] - photo[0] / photo[1]))


def _require_guardrail() -> None:
    if not find_spec("cosmos_guardrail"):
        raise InputError(
            "This Cosmos3 checkpoint is configured to run NVIDIA's safety checker, which is not "
            "installed. Run: pip install cosmos_guardrail. Read NVIDIA's licence before "
            "you set safety_checker to false instead."
        )
    require_access(*GUARDRAIL_WEIGHTS)


SPEC = ModelSpec(
    # The paper asked for 96 and 288 frames, which the VAE cannot represent.
    defaults=GenerationSettings(
        frames=FrameCounts(L1=97, L2=289), fps=24, steps=35, guidance=6, shift=10
    ),
    canvas=_canvas,
    frames=range(5, MAX_FRAMES + 1, 4),
    side_multiple=16,
    supported_sizes=((320, 192), (832, 480), (1280, 720), (1360, 768)),
    negative_prompt=Published(
        "NVIDIA/cosmos-framework/raw/5eee9ed574255f017b192161bfbb5a10253d65cf/"
        "cosmos_framework/inference/defaults/neg_prompts.json",
        "66fc51e1267bacb290659a84717bc72a859e09d0cd021e74b25847bdcd8e72db",
        characters=14_850,
    ),
    unused=("text_tokens",),
    usage=USAGE,
    allows_tf32=False,  # its rotary embedding is a matrix product, and TF32 would merge positions
)


class Cosmos:
    # These process the video. to_q, to_k and the other projections process the text.
    lora_targets = (
        r"layers\.\d+\.(self_attn\.(add_[qkv]_proj|to_add_out)|mlp_moe_gen\.(gate|up|down)_proj)"
    )
    block_classes: tuple[str, ...] = ("Cosmos3VLTextMoTDecoderLayer",)

    def __init__(self, pipeline: Cosmos3OmniPipeline) -> None:
        self.pipeline = pipeline
        self.transformers = {"transformer": pipeline.transformer}
        self._default_scheduler = pipeline.scheduler

    @classmethod
    def spec(cls, read_config: ReadConfig) -> ModelSpec:
        if read_config("model_index.json").get("enable_safety_checker", True):
            return replace(SPEC, check_safety_checker=_require_guardrail)
        return SPEC

    @classmethod
    def load(cls, name: str, dtype: torch.dtype, loading: LoadingSettings) -> Self:
        unchecked = {} if loading.safety_checker else {"enable_safety_checker": False}
        pipeline = Cosmos3OmniPipeline.from_pretrained(
            name,
            revision=loading.revision,
            dtype={"default": dtype, "vae": torch.float32},
            use_safetensors=True,
            **unchecked,
        )
        return cls(pipeline)

    def generate(self, task: Task, params: GenerationParams, seed: int) -> Clip:
        self.pipeline.scheduler = with_shift(self._default_scheduler, params.shift)
        with _blocked_as_failure():
            frames = self.pipeline(
                image=params.fit(task.photo()),
                prompt=task.instruction,
                negative_prompt=params.negative_prompt,
                height=params.height,
                width=params.width,
                num_frames=params.frames,
                fps=params.fps,
                num_inference_steps=params.steps,
                guidance_scale=params.guidance,
                generator=torch.Generator().manual_seed(seed),
                # For its checker, the pipeline would truncate a tensor's values, not round them.
                output_type="pt" if self.pipeline.safety_checker is None else "pil",
            ).video
        return Clip.of(frames, params.fps)

    @torch.no_grad()
    def encode(self, task: Task, params: GenerationParams) -> Encoding:
        """The VAE is causal, so the photo alone gives latent frame 0. There is no text encoder."""
        photo = self.pipeline.video_processor.preprocess(params.fit(task.photo()))[:, :, None]
        return {"photo": self.pipeline._encode_video(photo.to(self.pipeline.transformer.device))}

    def flow(self, task: Task, params: GenerationParams, encoding: Encoding) -> "CosmosFlow":
        scheduler = with_shift(self._default_scheduler, params.shift)
        return CosmosFlow(self.pipeline, scheduler, task, params, encoding["photo"])

    def encode_video(self, flow: "CosmosFlow", video: Tensor) -> Tensor:
        return encode_wan(self.pipeline.vae, video)


class CosmosFlow:
    """Latents are [B, C, T, H, W]. The safety checker sees rollouts, as it sees other videos."""

    @torch.no_grad()
    def __init__(
        self,
        pipeline: Cosmos3OmniPipeline,
        scheduler: Any,
        task: Task,
        params: GenerationParams,
        photo: Tensor,
    ) -> None:
        self._pipeline, self._params = pipeline, params
        self._device = pipeline.transformer.device
        self._check_instruction(task.instruction)
        grid = {}
        if pipeline.config.use_native_flow_schedule:
            first = 1 - 1 / scheduler.config.num_train_timesteps
            grid["sigmas"] = np.linspace(first, 0, params.steps + 1)[:-1]
        scheduler.set_timesteps(params.steps, device=self._device, **grid)
        self.sigmas: list[float] = scheduler.sigmas.tolist()
        self._timesteps = scheduler.timesteps

        self._photo_latents = photo.to(self._device)
        channels, _, height, width = self._photo_latents.shape[1:]
        frames = (params.frames - 1) // pipeline.vae_scale_factor_temporal + 1
        shape = (channels, frames, height, width)
        self.latent_mask = torch.ones(shape, dtype=torch.bool).to(self._device)
        self.latent_mask[:, 0] = False

        texts = pipeline.tokenize_prompt(
            task.instruction,
            params.negative_prompt,
            params.frames,
            params.height,
            params.width,
            params.fps,
        )
        passes = 1 if params.guidance == 1 else 2
        self._layouts = [self._layout(text) for text in texts[:passes]]

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        videos = self._with_first_frame(latents).to(self._pipeline.transformer.dtype)
        # The transformer has no batch axis.
        cond, *uncond = (
            torch.cat([self._predict(video, step, layout) for video in videos.split(1)])
            for layout in self._layouts
        )
        return torch.lerp(uncond[0], cond, self._params.guidance) if uncond else cond

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Clip | GenerationFailed]:
        videos = decode_wan(self._pipeline.vae, self._with_first_frame(latents))
        return [self._checked(Clip.of(video, self._params.fps)) for video in videos]

    def _with_first_frame(self, latents: Tensor) -> Tensor:
        return torch.where(self.latent_mask, latents, self._photo_latents)

    def _predict(self, video: Tensor, step: int, layout: dict[str, Any]) -> Tensor:
        timesteps = self._timesteps[step].expand(len(layout["vision_mse_loss_indexes"]))
        transformer = self._pipeline.transformer
        [velocity] = transformer(vision_tokens=[video], vision_timesteps=timesteps, **layout).sample
        return torch.as_tensor(velocity, dtype=torch.float32)

    def _layout(self, token_ids: list[int]) -> dict[str, Any]:
        """Return the positions of text and video in the one sequence that the transformer reads."""
        text = self._pipeline._prepare_text_segment(token_ids, self._device)
        video = self._pipeline._prepare_vision_segment(
            self.latent_mask[None],
            has_image_condition=True,
            mrope_offset=text.pop("vision_start_temporal_offset"),
            vision_fps=self._params.fps,
            curr=len(token_ids),
            device=self._device,
        )
        positions = torch.cat([text.pop("text_mrope_ids"), video.pop("vision_mrope_ids")], dim=1)
        places = {name: value for name, value in video.items() if name.startswith("vision_")}
        return {**text, **places, "position_ids": positions, "sequence_length": positions.shape[1]}

    def _check_instruction(self, instruction: str) -> None:
        if (checker := self._pipeline.safety_checker) is None:
            return
        with _on_device(checker, self._device):
            safe = checker.check_text_safety(instruction)
        if not safe:
            raise _blocked("instruction")

    def _checked(self, clip: Clip) -> Clip | GenerationFailed:
        """Return the video with faces blurred, or a failure if the checker blocks it."""
        if (checker := self._pipeline.safety_checker) is None:
            return clip
        with _on_device(checker, self._device):
            pixels = checker.check_video_safety(np.ascontiguousarray(clip.pixels))
        return _blocked("video") if pixels is None else Clip.of(pixels, clip.fps)


def _blocked(what: str) -> GenerationFailed:
    return GenerationFailed(f"Cosmos3's safety checker blocked the {what}")


@contextmanager
def _on_device(checker: Any, device: torch.device) -> Iterator[None]:
    checker.to(device)
    yield
    checker.to("cpu")


@contextmanager
def _blocked_as_failure() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        # diffusers has no exception class for blocked content.
        if not str(error).startswith("Cosmos Guardrail detected"):
            raise
        raise _blocked("instruction" if "unsafe text" in str(error) else "video") from None
