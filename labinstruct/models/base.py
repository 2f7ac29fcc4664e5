"""The contracts of a model. This module does not import torch.

Evaluation knows a model only as a `Generator`. Training knows it only as a `Family` and the
`Flow` that the family makes for a task. A `ModelSpec` holds a checkpoint's defaults and limits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

from labinstruct.caveats import Caveat
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.models.negative_prompts import Published
from labinstruct.models.settings import (
    MAX_FRAMES,
    GenerationParams,
    GenerationSettings,
    LoadingSettings,
    flag_or_key,
)
from labinstruct.models.sizes import Canvas, Size, same_area
from labinstruct.video.clip import Clip as Clip  # public through this package

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Encoding: TypeAlias = "dict[str, Tensor]"
"""A task's encoded text and photo. Training saves it to disk and reads it back on the CPU."""

ReadConfig: TypeAlias = Callable[[str], dict[str, Any]]
"""Reads one of a checkpoint's JSON files, such as "transformer/config.json"."""


class GenerationFailed(Exception):
    """The model gave no video for this task. The task gets no score, and other tasks continue."""


class Family(Protocol):
    """All that differs between open models. An instance holds one loaded pipeline."""

    lora_targets: str
    """A regular expression for the whole names of the modules that get LoRA by default."""
    block_classes: tuple[str, ...]
    """The class names of the transformer's repeated blocks, which FSDP shards one by one."""
    pipeline: Any
    """The diffusers pipeline. It is set on the instance."""
    transformers: dict[str, Any]
    """The networks that get an adapter, by their name in the pipeline. It is set on the instance.

    The first is named "transformer", and a second expert "transformer_2".
    """

    @classmethod
    def spec(cls, read_config: ReadConfig) -> ModelSpec:
        """Return the checkpoint's defaults and limits, or raise InputError if it does not fit."""

    @classmethod
    def load(cls, name: str, dtype: torch.dtype, loading: LoadingSettings) -> Self:
        """Load a folder or Hub id onto the CPU, with every component at `loading.revision`."""

    def generate(self, task: Task, params: GenerationParams, seed: int) -> Clip:
        """Generate one video with the diffusers pipeline, as a user of the adapter would."""

    def encode(self, task: Task, params: GenerationParams) -> Encoding:
        """Run the encoders on the task's instruction and photo, without gradients."""

    def flow(self, task: Task, params: GenerationParams, encoding: Encoding) -> Flow:
        """Prepare a task's rollouts without running an encoder.

        Like `generate`, it raises GenerationFailed if a safety checker refuses the task.
        """


class EncodesVideos(Protocol):
    """A family that has this method can also be trained on reference clips."""

    def encode_video(self, flow: Any, video: Tensor) -> Tensor:
        """Return the latents that `flow.decode` would turn into this video, without gradients.

        `video` is float32 [1, 3, frames, height, width], from -1 to 1, on the model's device.
        """


class Flow(Protocol):
    """A flow-matching model, conditioned on one task. It keeps no state between calls.

    Latents are float32, [B, *latent_mask.shape], and hold everything that changes from one
    denoising step to the next. At noise level sigma, they are (1 - sigma) * data + sigma * noise.
    """

    sigmas: list[float]
    """The noise level before each step, falling from about 1, and then a final 0."""
    latent_mask: Tensor
    """bool, usually [C, T, H, W], on the model's device. It is true where the policy generates.

    Other latents, such as the photo's frame or a soundtrack, get no SDE noise and no loss.
    """

    def velocity(self, latents: Tensor, step: int) -> Tensor:
        """Predict noise minus data, after guidance: float32, in the shape of `latents`.

        For sharding, the transformer's calls may depend on the step and on B, but not on the task.
        """

    def decode(self, latents: Tensor) -> Sequence[Clip | GenerationFailed]:
        """Decode B videos. A video that a safety checker blocks is returned as a failure."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A checkpoint's default settings and limits. They are known before its weights load."""

    defaults: GenerationSettings
    """It must set frames, fps, steps and guidance. Built-in families use the paper's values."""
    frames: range = range(1, MAX_FRAMES + 1)
    """The legal numbers of frames."""
    side_multiple: int = 16
    """Height and width must be multiples of this number."""
    canvas: Canvas = same_area
    """Chooses a video's size from the photo's size, unless height and width set an area."""
    supported_sizes: tuple[Size, ...] = ()
    """The (width, height) that the vendor supports. A video of another area gets a label."""
    negative_prompt: str | Published | None = None
    """The vendor's negative prompt, which becomes the default. A `Published` one is downloaded."""
    solvers: tuple[str, ...] = ()
    """The values of the setting `solver` that the family follows."""
    token_multiple: int = 1
    """text_tokens must be a multiple of this number."""
    min_steps: int = 1
    fixed: Mapping[str, float] = field(default_factory=dict)
    """The settings that have only one legal value, with that value."""
    unused: tuple[str, ...] = ()
    """The settings that this model does not have. Setting one is an error."""
    offloadable: tuple[str, ...] = ("text_encoder", "image_encoder", "vae")
    """The pipeline's components that offload = "encoders" keeps on the CPU while they are idle."""
    packages: Mapping[str, str] = field(default_factory=dict)
    """Further modules that the model needs, each with the argument for `pip install`."""
    usage: str | None = None
    """A Jinja template of the model card's Python snippet. usage.py lists its variables."""
    allows_tf32: bool = True
    """Set it to False if one of the model's float32 matrix products needs its full precision."""

    # Only built-in families use the fields below. They are not part of the public interface.
    json_captions: bool = False
    """The model was trained on JSON captions, and the paper rewrote its instructions as such."""
    tokenizer: str = "tokenizer"
    """The component that counts an instruction's tokens."""
    clean_text: Callable[[str], str] = str.strip
    """What the pipeline does to a text before it is tokenized."""
    max_tokens: int | None = None
    """The pipeline's own limit, if the setting text_tokens is unused."""
    min_guidance: float = 0
    """The pipeline treats a lower guidance as this one."""
    two_experts: bool = False
    masks_attention: bool = False
    """The transformer passes a mask to its attention, which some back ends cannot take."""
    check_safety_checker: Callable[[], None] | None = None
    """It is set if the checkpoint runs a safety checker, and raises if that cannot run here."""
    second_expert_start: Callable[[ReadConfig, GenerationSettings], int] | None = None
    """Returns the number of denoising steps before the second of `two_experts` takes over."""

    def __post_init__(self) -> None:
        values = {key: getattr(self.defaults, key) for key in ("fps", "steps", "guidance")}
        values |= {f"frames.{level}": count for level, count in self.defaults.frames}
        if missing := [key for key, value in values.items() if value is None]:
            raise InputError(f"ModelSpec.defaults lacks {', '.join(missing)}. Give each a value.")

    def check(self, settings: GenerationSettings, prefix: str) -> None:
        """Refuse settings that the pipeline would round, ignore, or reject only after loading."""

        def refusal(key: str, value: object, remedy: str) -> InputError:
            return InputError(f"{flag_or_key(prefix, key)} is {value!r}. This model {remedy}.")

        if (settings.height is None) != (settings.width is None):
            raise InputError(f"Set both {prefix}height and {prefix}width, or neither.")
        side = self.side_multiple
        multiples = {"height": side, "width": side, "text_tokens": self.token_multiple}
        for key, value in settings.of_videos().items():
            if key in multiples and value % multiples[key]:
                raise refusal(key, value, f"needs a multiple of {multiples[key]}")
            if key in self.fixed and value != self.fixed[key]:
                raise refusal(key, value, f"takes only {self.fixed[key]}")
            if key in self.unused or (key == "solver" and value not in self.solvers):
                raise refusal(key, value, "has no such setting: leave it out")
            if key == "steps" and value < self.min_steps:
                raise refusal(key, value, f"needs at least {self.min_steps}")
        for _, count in settings.frames:
            if count not in self.frames:
                raise refusal("frames", count, self._legal_frames(count))

    def _legal_frames(self, near: int) -> str:
        legal = self.frames
        nearest = [n for n in legal if n < near][-1:] + [n for n in legal if n > near][:1]
        return (
            f"makes {legal.step}n + {legal.start % legal.step} frames, from {legal[0]} to "
            f"{legal[-1]}: use {' or '.join(map(str, nearest))}"
        )


@dataclass(frozen=True)
class ResumeInfo:
    """The model with which a run, or a folder of videos, was started."""

    model: str
    revision: str | None
    same_area_families: tuple[str, ...]
    """The families whose videos have the area of 480p there, whatever their own size is."""
    renames_loras: bool
    """Whether a Wan LoRA was applied by our own table of names, and so with all its tensors."""
    video: GenerationSettings | None = None
    """The guidance and the negative prompt of a folder's videos."""
    cuts_inputs: bool = False
    """Whether photos are cropped to the size there, and instructions are cut to fit."""


@dataclass(frozen=True)
class VideoRequest:
    task: Task
    seed: int
    folder: Path
    """The task's own folder, where a generator may keep what it needs to resume."""
    is_padding: bool = False
    """The result is thrown away. A sharded model needs only this rank's passes."""


VideoResult: TypeAlias = tuple[VideoRequest, Clip | bytes | GenerationFailed]
"""A request with its frames or its MP4 file's content, or with the reason why there is none."""


class Generator(Protocol):
    """A source of videos: a local pipeline or a hosted model."""

    def provenance(self, task: Task) -> dict[str, Any]:
        """Return all that decides this task's video, except the seed, without loading weights."""

    def params(self, task: Task) -> GenerationParams:
        """Return the size, length and frame rate that this task's video will have."""

    def caveats(self, tasks: Sequence[Task]) -> list[Caveat]:
        """Return the labels of the settings that depart from the paper's, and any marks."""

    def require_whole(self, tasks: Sequence[Task]) -> None:
        """Refuse a task whose instruction or photo the model would not get whole."""

    def require_room(self) -> None:
        """Refuse a model that this machine cannot run. No weights load."""

    def refusal(self, task: Task) -> GenerationFailed | None:
        """Say whether the model would refuse a task, without running the transformer."""

    def generate_all(self, requests: Iterable[VideoRequest], /) -> Iterator[VideoResult]:
        """Yield one result for each request, in any order."""
