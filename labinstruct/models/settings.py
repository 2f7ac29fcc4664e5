"""Generation settings, and what they come to for one task."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

from PIL import Image, ImageOps
from pydantic import Field, model_validator

from labinstruct.benchmark.folder import spread
from labinstruct.benchmark.task import Level, Task
from labinstruct.models.canvas import Canvas, same_area
from labinstruct.schema import Settings, validate
from labinstruct.video.clip import MAX_FPS

MAX_SIDE = 4096
MAX_FRAMES = 2001
MAX_PHOTOS_OPENED = 300


class FrameCounts(Settings):
    L1: int | None = Field(None, ge=1, le=MAX_FRAMES)
    """Frames in a Level 1 video."""
    L2: int | None = Field(None, ge=1, le=MAX_FRAMES)
    """Frames in a Level 2 video."""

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
    """What is unset comes from the model's generation.toml, or else from the paper."""

    height: int | None = Field(None, ge=1, le=MAX_SIDE)
    """With width. Without them, the model's default size for the photo's shape is used."""
    width: int | None = Field(None, ge=1, le=MAX_SIDE)
    """With height."""
    frames: FrameCounts = FrameCounts()
    """Frames in a video of either level."""
    fps: float | None = Field(None, gt=0, le=MAX_FPS)
    """The rate at which the model's frames play."""
    steps: int | None = Field(None, ge=1, le=1000)
    """Denoising steps."""
    guidance: float | None = Field(None, ge=0)
    """Classifier-free guidance; 1 is none."""
    shift: float | None = Field(None, gt=0)
    """The shift of the noise schedule."""
    negative_prompt: str | None = None
    """What guidance steers away from."""
    negative_prompt_file: str | None = None
    """A file that holds the negative prompt, such as your copy of the vendor's."""
    text_tokens: int | None = Field(None, ge=1, le=4096)
    """The length to which instructions are cut or padded."""

    @model_validator(mode="after")
    def _one_negative_prompt(self) -> Self:
        if self.negative_prompt is not None and self.negative_prompt_file is not None:
            raise ValueError("negative_prompt and negative_prompt_file are both set. Remove one.")
        return self

    def over(self, defaults: "GenerationSettings") -> Self:
        """These settings, with the gaps filled from `defaults`."""
        under, own = (each.model_dump(exclude_none=True) for each in (defaults, self))
        merged = under | own | {"frames": under["frames"] | own["frames"]}
        return validate(type(self), merged, "With the model's defaults")

    def frames_of(self, task: Task) -> int:
        """Of settings that a model has completed."""
        return int(getattr(self.frames, task.level))

    def of_videos(self) -> dict[str, Any]:
        """The keys of this class, without those that a subclass adds."""
        return self.model_dump(include=set(GenerationSettings.model_fields), exclude_none=True)


class GenerationParams(Settings):
    """Complete settings for one task's video."""

    height: int
    width: int
    frames: int
    fps: float
    steps: int
    guidance: float
    shift: float | None = None
    negative_prompt: str = ""
    text_tokens: int = 512

    @classmethod
    def of(
        cls,
        task: Task,
        settings: GenerationSettings,
        side_multiple: int,
        canvas: Canvas = same_area,
    ) -> Self:
        chosen = settings.of_videos() | {"frames": settings.frames_of(task)}
        if settings.height is None:
            size = canvas(task.photo().size, side_multiple)
            chosen["width"], chosen["height"] = (min(side, MAX_SIDE) for side in size)
        return cls(**chosen)

    @property
    def pixels(self) -> int:
        return self.frames * self.height * self.width

    @property
    def dimensions(self) -> str:
        return f"{self.width} x {self.height} and {self.frames} frames"

    def fit(self, photo: Image.Image) -> Image.Image:
        """Crop about the centre; the pipeline itself would stretch."""
        return ImageOps.fit(photo, (self.width, self.height), Image.Resampling.LANCZOS)


def largest(
    tasks: Sequence[Task], params: Callable[[Task], GenerationParams]
) -> tuple[Task, GenerationParams]:
    """The task with the most pixels, and of those the longest instruction."""
    shots = ((task, params(task)) for task in spread(tasks, MAX_PHOTOS_OPENED))
    return max(shots, key=lambda each: (each[1].pixels, len(each[0].instruction)))


def params_per_level(
    tasks: Sequence[Task], params: Callable[[Task], GenerationParams]
) -> list[tuple[Task, GenerationParams]]:
    return [(task, params(task)) for task in {task.level: task for task in tasks}.values()]


class LoadingSettings(Settings):
    revision: str | None = None
    """A commit or tag of a model on the Hub. By default the newest, or the one being resumed."""
    offload: Literal["none", "encoders", "all"] = "none"
    """What waits on the CPU while it is idle: the encoders and the VAE, or transformers too."""
    vae_tiling: bool = False
    """Encode and decode in tiles. It saves memory, and changes the pixels a little."""
    safety_checker: bool = True
    """false turns off the checker of a Cosmos3 checkpoint that has one. Read NVIDIA's licence."""


PLAIN = LoadingSettings()
