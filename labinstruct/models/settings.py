"""Settings for loading a model and generating with it, and their values for one task."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

from PIL import Image, ImageOps
from pydantic import Field, model_validator

from labinstruct.caveats import Caveat, label
from labinstruct.data.folder import spread
from labinstruct.data.task import Level, Task
from labinstruct.errors import InputError
from labinstruct.models.sizes import MAX_SIDE, Size
from labinstruct.models.sizes import PAPER_AREA as PAPER_AREA
from labinstruct.schema import Settings, validate
from labinstruct.video.clip import MAX_FPS

MAX_FRAMES = 2001
MAX_PHOTOS_OPENED = 300
TEXT_TOKENS = 512

# These are the names of diffusers. The exact back ends differ from each other only by rounding.
ExactAttention = Literal[
    "native",
    "_native_cudnn",
    "_native_efficient",
    "_native_flash",
    "flash",
    "flash_hub",
    "_flash_3",
    "_flash_3_hub",
    "flash_4_hub",
    "xformers",
]
QuantisedAttention = Literal["sage", "sage_hub"]


def flag_or_key(prefix: str, key: str) -> str:
    """Name a setting as the user wrote it: `prefix` is "--", or a table's name with its dot."""
    return prefix + (key.replace("_", "-") if prefix == "--" else key)


class FrameCounts(Settings):
    L1: int | None = Field(None, ge=1, le=MAX_FRAMES)
    """Number of frames in a Level 1 video."""
    L2: int | None = Field(None, ge=1, le=MAX_FRAMES)
    """Number of frames in a Level 2 video."""

    @model_validator(mode="before")
    @classmethod
    def _one_number_for_both(cls, value: Any) -> Any:
        return dict.fromkeys(Level, value) if isinstance(value, int | str) else value

    @staticmethod
    def spelt_out(dotted: dict[str, Any]) -> dict[str, Any]:
        """Turn `frames` into `frames.l1` and `frames.l2`, so that each can be replaced alone."""
        both = [key for key in dotted if key.split(".")[-1] == "frames"]
        levels = {f"{key}.{level.lower()}": dotted[key] for key in both for level in Level}
        return levels | {key.lower(): value for key, value in dotted.items() if key not in both}


class GenerationSettings(Settings):
    """An unset key comes from the model's generation.toml, or else from its family's defaults."""

    height: int | None = Field(None, ge=1, le=MAX_SIDE)
    """With width, it sets the video's area in pixels. The video takes its photo's shape."""
    width: int | None = Field(None, ge=1, le=MAX_SIDE)
    """With height, it sets the video's area in pixels."""
    frames: FrameCounts = FrameCounts()
    """Number of frames in a video, for both levels."""
    fps: float | None = Field(None, gt=0, le=MAX_FPS)
    """Frame rate of the generated video."""
    steps: int | None = Field(None, ge=1, le=1000)
    """Number of denoising steps."""
    guidance: float | None = Field(None, ge=0)
    """Classifier-free guidance scale. 1 turns guidance off."""
    shift: float | None = Field(None, gt=0)
    """Shift of the noise schedule. A larger shift spends more steps at high noise."""
    solver: Literal["euler"] | None = None
    """With euler, Wan takes Euler steps at evenly spaced and then shifted noise levels, as its
    four-step LoRAs need. By default, the checkpoint's own scheduler is used."""
    negative_prompt: str | None = None
    """Negative prompt for classifier-free guidance. The default is the vendor's. An empty text
    means none."""
    negative_prompt_file: str | None = None
    """A file that holds the negative prompt."""
    text_tokens: int | None = Field(None, ge=1, le=4096)
    """Number of tokens that the text encoder reads. A longer instruction is refused."""

    @model_validator(mode="after")
    def _one_negative_prompt(self) -> Self:
        if self.negative_prompt is not None and self.negative_prompt_file is not None:
            raise ValueError("negative_prompt and negative_prompt_file are both set. Remove one.")
        return self

    def over(self, defaults: "GenerationSettings") -> Self:
        """Return these settings, with each unset key taken from `defaults`."""
        under, own = (each.model_dump(exclude_none=True) for each in (defaults, self))
        merged = under | own | {"frames": under["frames"] | own["frames"]}
        return validate(type(self), merged, "With the model's defaults")

    @property
    def area(self) -> int:
        """It is 0 if the size is left to the model."""
        return (self.width or 0) * (self.height or 0)

    def frames_of(self, task: Task) -> int:
        """Return the task's number of frames. `Model.complete` must have filled it in."""
        return int(getattr(self.frames, task.level))

    def of_videos(self) -> dict[str, Any]:
        """Return the keys that are set, without those that a subclass adds."""
        return self.model_dump(include=set(GenerationSettings.model_fields), exclude_none=True)


class GenerationParams(Settings):
    """The complete settings of one task's video. Its fields are stored with each video."""

    height: int
    width: int
    frames: int
    fps: float
    steps: int
    guidance: float
    shift: float | None = None
    solver: str | None = None
    negative_prompt: str = ""
    text_tokens: int = TEXT_TOKENS

    @classmethod
    def of(cls, task: Task, settings: GenerationSettings, size: Size) -> Self:
        own = {"frames": settings.frames_of(task), "width": size[0], "height": size[1]}
        return cls(**settings.of_videos() | own)

    @property
    def pixels(self) -> int:
        return self.frames * self.height * self.width

    @property
    def dimensions(self) -> str:
        return f"{self.width} x {self.height} and {self.frames} frames"

    def fit(self, photo: Image.Image) -> Image.Image:
        """Resize the photo, and crop what rounding leaves over. A pipeline would stretch it."""
        return ImageOps.fit(photo, (self.width, self.height), Image.Resampling.LANCZOS)


class SegmentSettings(GenerationSettings):
    stepwise: bool = False
    """Make each video as a chain of segments of Level 1's length, which a planner describes."""

    def segments_of(self, task: Task) -> int:
        """Return how many cover the task's frames, if neighbours share one."""
        if not self.stepwise:
            return 1
        return max(1, math.ceil((self.frames_of(task) - 1) / ((self.frames.L1 or 0) - 1)))

    def clips_of(self, task: Task) -> int:
        """Return how often the pipeline runs for one video."""
        return self.segments_of(task)

    def clip_frames(self, task: Task) -> int:
        """Return the frames that one run of the pipeline makes."""
        frames = self.frames_of(task)
        return min(frames, self.frames.L1 or 0) if self.stepwise else frames

    def of_a_clip(self, video: GenerationParams) -> GenerationParams:
        frames = min(video.frames, self.frames.L1 or 0) if self.stepwise else video.frames
        return video.model_copy(update={"frames": frames})

    def given_whole(self, tasks: Sequence[Task]) -> list[Task]:
        """Return the tasks whose own instruction the model reads."""
        return [task for task in tasks if self.segments_of(task) == 1]


class StepwiseSettings(SegmentSettings):
    candidates: int = Field(1, ge=1, le=64)
    """With stepwise, the judge picks each segment from this many, by the planner's questions."""

    @model_validator(mode="after")
    def _candidates_are_segments(self) -> Self:
        if self.candidates > 1 and not self.stepwise:
            raise ValueError("candidates has an effect only with stepwise. Set both, or neither.")
        return self

    @property
    def labels(self) -> list[Caveat]:
        labels = {"stepwise": self.stepwise, f"{self.candidates} candidates": self.candidates > 1}
        return [label(text) for text, applies in labels.items() if applies]

    def clips_of(self, task: Task) -> int:
        return self.segments_of(task) * self.candidates


def largest(
    tasks: Sequence[Task], params: Callable[[Task], GenerationParams]
) -> tuple[Task, GenerationParams]:
    """Return the task with the most pixels. The longest instruction breaks a tie."""
    candidates = ((task, params(task)) for task in spread(tasks, MAX_PHOTOS_OPENED))
    return max(candidates, key=lambda each: (each[1].pixels, len(each[0].instruction)))


def params_per_level(
    tasks: Sequence[Task], params: Callable[[Task], GenerationParams]
) -> list[tuple[Task, GenerationParams]]:
    return [(task, params(task)) for task in {task.level: task for task in tasks}.values()]


class LoadingSettings(Settings):
    is_trained: ClassVar[bool] = False

    family: str | None = None
    """The model's family: a built-in name, or your own class as file.py:Name or
    package.module:Name. By default, it is detected from the model's configuration."""
    revision: str | None = None
    """Commit or tag of a Hub model. The default is the newest; resumed work keeps its own."""
    frozen_lora: str | None = None
    """A LoRA, such as one for sampling in four steps, that is merged into the weights before any
    other adapter. The result counts as another base model. It is a file, a folder, or
    hf://OWNER/REPOSITORY/PATH on the Hub."""
    device: Literal["auto", "cpu"] = "auto"
    """With cpu, the model runs on the CPU. Without that, a real-size model needs a GPU."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Precision of the frozen weights and of the passes. On a GPU, auto is bfloat16."""
    offload: Literal["none", "encoders", "all"] = "none"
    """Keep idle components on the CPU: the encoders and the VAE, or the transformers too (all)."""
    shard: bool = False
    """Shard the transformer's frozen weights over the processes of each node, with FSDP2."""
    vae_tiling: bool = False
    """Run the VAE in tiles. This saves memory, and changes the pixels a little."""
    safety_checker: bool = True
    """Run Cosmos3's safety checker, if configured. Read NVIDIA's licence before disabling it."""
    attention_backend: Literal[ExactAttention, QuantisedAttention] | None = None
    """The transformer's attention kernel, by its name in diffusers. By default, torch chooses.
    The sage kernels compute in 8 bits: they change the pixels, and cannot train."""
    compile: bool = False
    """Compile the transformer's repeated blocks with torch.compile. The first passes are slow."""
    float8_weights: bool = False
    """Store the transformer's frozen weights in 8 bits. This halves their memory, and changes the
    pixels."""

    @model_validator(mode="after")
    def _compiled_weights_stay_as_they_are(self) -> Self:
        if self.compile and (self.float8_weights or self.offload == "all"):
            other = "float8_weights" if self.float8_weights else "offload = 'all'"
            raise ValueError(
                f"compile cannot be combined with {other}, which replaces each layer's weights "
                "during a pass. Leave one of them out."
            )
        return self

    @model_validator(mode="after")
    def _can_shard_if_asked(self) -> Self:
        if self.shard:
            self.require_shardable()
        return self

    def require_shardable(self) -> None:
        """Both keys replace a weight's memory around each layer, so FSDP could not manage it."""
        if self.float8_weights or self.offload == "all":
            key = "float8_weights" if self.float8_weights else "offload = 'all'"
            raise InputError(
                f"{key} cannot be combined with sharding. Leave it out, and add GPUs if the "
                "model still does not fit."
            )

    @property
    def quantised_attention(self) -> str | None:
        is_quantised = self.attention_backend in get_args(QuantisedAttention)
        return self.attention_backend if is_quantised else None

    def caveats(self) -> list[Caveat]:
        frozen = Path(self.frozen_lora).absolute().name if self.frozen_lora else None
        labels = {
            f"frozen LoRA {frozen}": frozen,
            "float32": self.dtype == "float32",
            "8-bit weights": self.float8_weights,
            "8-bit attention": self.quantised_attention,
            "tiled VAE": self.vae_tiling,
        }
        return [label(text) for text, applies in labels.items() if applies]


PLAIN = LoadingSettings()
