"""HunyuanVideo 1.5 image-to-video, as a model family outside the package.

    labinstruct generate --model MODEL --family examples/hunyuan_video_15.py:HunyuanVideo15 \
        --data DATA --out videos

In a recipe, set `model.family` to the same import path. models/base.py describes each member.
In tensor shapes, B counts videos, and C, T, H and W are the latents' channels, frames, height and
width.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from diffusers import ClassifierFreeGuidance, HunyuanVideo15ImageToVideoPipeline
from torch import Tensor

from labinstruct import InputError, Task
from labinstruct.models import (
    Clip,
    GenerationParams,
    GenerationSettings,
    LoadingSettings,
    ModelSpec,
)

# The transformer's text arguments, in the order in which `encode_prompt` returns them.
TEXT_INPUTS = (
    "encoder_hidden_states",
    "encoder_attention_mask",
    "encoder_hidden_states_2",
    "encoder_attention_mask_2",
)

# The model card's snippet. It must generate the same video as `HunyuanVideo15.generate`.
USAGE = """\
import torch
from diffusers import ClassifierFreeGuidance, HunyuanVideo15ImageToVideoPipeline

model, revision = {{ model | pprint }}, {{ revision | pprint }}
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
pipeline = HunyuanVideo15ImageToVideoPipeline.from_pretrained(model, revision=revision, dtype=dtype)
pipeline.transformer.load_lora_adapter(".", weight_name="pytorch_lora_weights.safetensors")
pipeline.to(device)
pipeline.guider = ClassifierFreeGuidance({{ settings.guidance }})
pipeline.tokenizer_max_length = {{ settings.text_tokens }}
{% if settings.shift %}
pipeline.scheduler.set_shift({{ settings.shift }})
{% endif %}


def generate(photo, instruction, frames, seed):
    pipeline.video_processor.calculate_default_height_width = lambda **_: photo.size[::-1]
    return pipeline(
        image=photo,
        prompt=instruction,
        negative_prompt={{ (settings.negative_prompt or "") | pprint }},
        num_frames=frames,
        num_inference_steps={{ settings.steps }},
        generator=torch.Generator().manual_seed(seed),
    ).frames[0]
"""


class HunyuanVideo15:
    lora_targets = r"transformer_blocks\.\d+\.(attn\.(to_[qkv]|to_out\.0)|ff\.net\.(0\.proj|2))"
    block_classes = ("HunyuanVideo15TransformerBlock",)

    def __init__(self, pipeline: HunyuanVideo15ImageToVideoPipeline) -> None:
        self.pipeline = pipeline
        self.transformers = {"transformer": pipeline.transformer}

    @classmethod
    def spec(cls, read_config: Callable[[str], dict[str, Any]]) -> ModelSpec:
        config = read_config("transformer/config.json")
        is_hunyuan = config.get("_class_name") == "HunyuanVideo15Transformer3DModel"
        if not is_hunyuan or config.get("task_type") != "i2v" or config.get("use_meanflow"):
            raise InputError("it needs a HunyuanVideo 1.5 I2V model that is not step-distilled.")
        return ModelSpec(
            defaults=GenerationSettings(
                frames={"L1": 97, "L2": 289},  # 4 and 12 seconds
                fps=24,
                steps=50,
                guidance=read_config("guider/guider_config.json")["guidance_scale"],
                text_tokens=1000,
            ),
            frames=range(5, 2002, 4),
            side_multiple=16,
            offloadable=("text_encoder", "text_encoder_2", "image_encoder", "vae"),
            usage=USAGE,
        )

    @classmethod
    def load(cls, name: str, dtype: torch.dtype, loading: LoadingSettings) -> Self:
        pipeline = HunyuanVideo15ImageToVideoPipeline.from_pretrained(
            name, revision=loading.revision, dtype=dtype, use_safetensors=True
        )
        return cls(pipeline)

    def generate(self, task: Task, params: GenerationParams, seed: int) -> Clip:
        pipeline = self.pipeline
        pipeline.scheduler = self._scheduler(params)
        pipeline.guider = ClassifierFreeGuidance(params.guidance)
        pipeline.tokenizer_max_length = params.text_tokens
        # The pipeline takes no height or width. It asks this method for a size.
        size = (params.height, params.width)
        pipeline.video_processor.calculate_default_height_width = lambda **_: size
        [frames] = pipeline(
            image=params.fit(task.photo()),
            prompt=task.instruction,
            negative_prompt=params.negative_prompt,
            num_frames=params.frames,
            num_inference_steps=params.steps,
            generator=torch.Generator().manual_seed(seed),
            output_type="pt",
        ).frames
        return Clip.of(frames, params.fps)

    @torch.no_grad()
    def encode(self, task: Task, params: GenerationParams) -> dict[str, Tensor]:
        pipeline, photo = self.pipeline, params.fit(task.photo())
        device, dtype = pipeline.transformer.device, pipeline.transformer.dtype
        pipeline.tokenizer_max_length = params.text_tokens
        prompts = [task.instruction]
        if params.guidance != 1:
            prompts.append(params.negative_prompt)
        texts = [pipeline.encode_prompt(prompt, device, dtype) for prompt in prompts]
        encoding = {  # row 0 is the instruction, and row 1 the negative prompt
            name: torch.cat([text[index] for text in texts])
            for index, name in enumerate(TEXT_INPUTS)
        }
        encoding["image_embeds"] = pipeline.encode_image(photo, 1, device, dtype)

        pixels = pipeline.video_processor.preprocess(photo, params.height, params.width)
        posterior = pipeline.vae.encode(pixels[:, :, None].to(device, dtype)).latent_dist
        encoding["photo"] = posterior.mode() * pipeline.vae.config.scaling_factor  # [1, C, 1, H, W]
        return encoding

    def flow(
        self, task: Task, params: GenerationParams, encoding: dict[str, Tensor]
    ) -> "HunyuanFlow":
        return HunyuanFlow(self.pipeline, self._scheduler(params), params, encoding)

    def _scheduler(self, params: GenerationParams) -> Any:
        """Return a new scheduler, so that one task's schedule cannot change another's."""
        scheduler = self.pipeline.scheduler.from_config(self.pipeline.scheduler.config)
        if params.shift is not None:
            scheduler.set_shift(params.shift)  # this leaves the configuration as it is
        return scheduler


class HunyuanFlow:
    """Latents are [B, C, T, H, W]. The model reads the photo in extra channels."""

    def __init__(
        self,
        pipeline: HunyuanVideo15ImageToVideoPipeline,
        scheduler: Any,
        params: GenerationParams,
        encoding: dict[str, Tensor],
    ) -> None:
        self._pipeline, self._params = pipeline, params
        device = pipeline.transformer.device
        self._encoding = {name: tensor.to(device) for name, tensor in encoding.items()}
        scheduler.set_timesteps(sigmas=np.linspace(1, 0, params.steps + 1)[:-1], device=device)
        self.sigmas: list[float] = scheduler.sigmas.tolist()
        self._timesteps = scheduler.timesteps

        photo = self._encoding["photo"]
        _, channels, _, height, width = photo.shape
        frames = (params.frames - 1) // pipeline.vae_scale_factor_temporal + 1
        # Every latent is generated, including those of frame 0.
        shape = (channels, frames, height, width)
        self.latent_mask = torch.ones(shape, dtype=torch.bool, device=device)
        # [1, C + 1, T, H, W]: frame 0 has the photo and a channel of ones, and the rest is zero.
        self._condition = photo.new_zeros(1, channels + 1, frames, height, width)
        self._condition[:, :channels, :1] = photo
        self._condition[:, channels:, :1] = 1

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        cond = self._predict(latents, step, row=0)
        if self._params.guidance == 1:
            return cond
        uncond = self._predict(latents, step, row=1)
        return uncond + self._params.guidance * (cond - uncond)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Clip]:
        vae = self._pipeline.vae
        scaled = latents.to(vae.dtype) / vae.config.scaling_factor
        # This VAE's attention mask has the right shape only for a single video.
        pixels = torch.cat([vae.decode(one).sample for one in scaled.split(1)])
        videos = self._pipeline.video_processor.postprocess_video(pixels, "pt")
        return [Clip.of(frames, self._params.fps) for frames in videos]

    def _predict(self, latents: Tensor, step: int, row: int) -> Tensor:
        def expand(shared: Tensor) -> Tensor:
            return shared.expand(len(latents), *shared.shape[1:])

        dtype = self._condition.dtype
        output = self._pipeline.transformer(
            hidden_states=torch.cat([latents.to(dtype), expand(self._condition)], dim=1),
            timestep=expand(self._timesteps[step, None]).to(dtype),
            image_embeds=expand(self._encoding["image_embeds"]),
            **{name: expand(self._encoding[name][row, None]) for name in TEXT_INPUTS},
        )
        return output.sample.float()
