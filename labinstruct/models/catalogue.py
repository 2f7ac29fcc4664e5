"""What can be known of a model without loading its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest, read_json, read_toml
from labinstruct.models.generation import FrameCounts, Generation, Shot
from labinstruct.schema import Record, validate

WAN_PAPER = Generation(frames=FrameCounts(L1=65, L2=193), fps=16, steps=30, guidance=5, shift=5)
# The paper did not run the 5B model. These are the same 4 and 12 seconds at its own rate.
WAN_5B = Generation(frames=FrameCounts(L1=97, L2=289), fps=24).over(WAN_PAPER)
WAN_FRAME_STRIDE = 4
# The end of each weights file stands for the whole, which may be tens of gigabytes.
TAIL_BYTES = 2**22

G = TypeVar("G", bound=Generation)


class ModelIndex(Record):
    expand_timesteps: bool = False


@dataclass(frozen=True)
class Model:
    name: str
    """An absolute folder, or a Hub id."""
    revision: str
    """Changes when other weights take the same name."""
    defaults: Generation
    side_multiple: int

    @classmethod
    def find(cls, name: str) -> Self:
        if Path(name).is_dir():
            name = str(Path(name).resolve())
        index = _file_of(name, "model_index.json")
        transformer = _file_of(name, "transformer/config.json")
        if not index or not transformer:
            raise InputError(
                f"{name} is not a diffusers pipeline: it lacks model_index.json or transformer/. "
                "Name a model's folder, or a Hub id that this machine can reach."
            )
        config = read_json(transformer)
        if (
            kind := isinstance(config, dict) and config.get("_class_name")
        ) != "WanTransformer3DModel":
            raise InputError(
                f"{name} holds a {kind}. Only Wan image-to-video models are supported."
            )

        is_5b = validate(ModelIndex, read_json(index), index).expand_timesteps
        if not is_5b and config.get("in_channels") == config.get("out_channels"):
            raise InputError(f"{name} is a text-to-video model. Use an I2V or TI2V one.")
        defaults = WAN_5B if is_5b else WAN_PAPER
        if own := _file_of(name, "generation.toml"):
            # A model with settings of its own keeps its scheduler, unless they say otherwise.
            without_shift = defaults.model_copy(update={"shift": None})
            defaults = validate(Generation, read_toml(own), own).over(without_shift)
        return cls(name, _revision(name, index.parent), defaults, side_multiple=32 if is_5b else 16)

    def complete(self, chosen: G, prefix: str = "--") -> G:
        """Fill in the defaults, and refuse what the pipeline would round without a word."""
        settings = chosen.over(self.defaults)
        if (settings.height is None) != (settings.width is None):
            raise InputError(f"Set both {prefix}height and {prefix}width, or neither.")
        for key, side in (("height", settings.height), ("width", settings.width)):
            if side and side % self.side_multiple:
                raise InputError(
                    f"{prefix}{key} is {side}. This model needs a multiple of {self.side_multiple}."
                )
        for _, frames in settings.frames:
            if over := (frames - 1) % WAN_FRAME_STRIDE:
                raise InputError(
                    f"{prefix}frames is {frames}. This model makes 4n + 1 frames: "
                    f"use {frames - over} or {frames - over + WAN_FRAME_STRIDE}."
                )
        return settings

    def shot(self, task: Task, settings: Generation) -> Shot:
        return Shot.of(task, settings, self.side_multiple)

    def shot_per_level(
        self, tasks: Sequence[Task], settings: Generation
    ) -> list[tuple[Task, Shot]]:
        examples = {task.level: task for task in tasks}.values()
        return [(task, self.shot(task, settings)) for task in examples]


def _revision(model: str, folder: Path) -> str:
    if not Path(model).is_absolute():
        return folder.name  # the Hub's cache names a snapshot after its commit

    def tail(file: Path) -> bytes:
        with file.open("rb") as weights:
            weights.seek(max(0, file.stat().st_size - TAIL_BYTES))
            return weights.read()

    return digest(*map(tail, sorted(folder.glob("*/*.safetensors"))))


def _file_of(model: str, name: str) -> Path | None:
    if Path(model).is_absolute():
        path = Path(model, name)
        return path if path.is_file() else None
    if model.count("/") != 1:
        return None

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(model, name))
    except RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if name == "generation.toml" and isinstance(error, FileNotFoundError):
            return None  # offline, and never cached
        raise InputError(f"{model} is no folder, and the Hub does not give it: {error}") from None
