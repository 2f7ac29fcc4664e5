"""What can be known of a model without loading its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self, TypeVar

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest, read_json, read_toml
from labinstruct.models.generation import Generation, Shot
from labinstruct.models.loading import Loading
from labinstruct.models.traits import COSMOS, LINGBOT, LTX, MINIMAX, WAN, WAN_2_1, WAN_5B, Traits
from labinstruct.schema import Record, validate

SHORT_NAMES = {
    "wan2.2": "Wan-AI/Wan2.2-I2V-A14B-Diffusers",
    "wan2.2-5b": "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    "wan2.1": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
    "ltx2.3": "diffusers/LTX-2.3-Diffusers",
    "cosmos3-nano": "nvidia/Cosmos3-Nano",
    "cosmos3-super": "nvidia/Cosmos3-Super",
    "minimax-h3": "MiniMaxAI/MiniMax-H3",
    "lingbot-video": "robbyant/lingbot-video-moe-30b-a3b",
    "lingbot-video-dense": "robbyant/lingbot-video-dense-1.3b",
}
TRAITS_BY_TRANSFORMER = {
    "WanTransformer3DModel": WAN,
    "LTX2VideoTransformer3DModel": LTX,
    "Cosmos3OmniTransformer": COSMOS,
    "MiniMaxH3Transformer3DModel": MINIMAX,
    "LingBotVideoTransformer3DModel": LINGBOT,
}
# The end of each weights file stands for the whole, which may be tens of gigabytes.
TAIL_BYTES = 2**22

G = TypeVar("G", bound=Generation)


class ModelIndex(Record):
    """With the defaults of the pipelines that read these keys."""

    expand_timesteps: bool = False
    enable_safety_checker: bool = True


@dataclass(frozen=True)
class Model:
    name: str
    """An absolute folder, or a Hub id."""
    revision: str
    """Changes when other weights take the same name."""
    defaults: Generation
    traits: Traits
    has_safety_checker: bool

    @classmethod
    def find(cls, name: str) -> Self:
        name = full_name(name)
        transformer = _required_file(name, "transformer/config.json")
        config = read_json(transformer)
        kind = config.get("_class_name") if isinstance(config, dict) else None
        if (traits := TRAITS_BY_TRANSFORMER.get(str(kind))) is None:
            raise InputError(
                f"{name} holds a {kind}. Name a model like one of {', '.join(SHORT_NAMES)}."
            )

        index_name = "modular_model_index.json" if traits is MINIMAX else "model_index.json"
        index_file = _required_file(name, index_name)
        index = validate(ModelIndex, read_json(index_file), index_file)
        if traits is WAN:
            traits = _wan_variant(name, config, index)
        defaults = traits.paper
        if own := _file_of(name, "generation.toml"):
            # A model with settings of its own keeps its scheduler, unless they say otherwise.
            without_shift = defaults.model_copy(update={"shift": None})
            defaults = validate(Generation, read_toml(own), own).over(without_shift)
        has_checker = traits is COSMOS and index.enable_safety_checker
        return cls(name, _revision(name, index_file.parent), defaults, traits, has_checker)

    def complete(self, chosen: G, prefix: str = "--") -> G:
        """Fill in the defaults, and refuse what this model cannot do."""
        settings = chosen.over(self.defaults)
        self.traits.check(settings, prefix)
        return settings

    def shot(self, task: Task, settings: Generation) -> Shot:
        return Shot.of(task, settings, self.traits.side_multiple, self.traits.canvas)

    def caveats(self, tasks: Sequence[Task], settings: Generation) -> list[str]:
        """What to know before setting the scores beside the paper's."""
        usual = self.defaults.of_videos()
        changed = [key for key, value in settings.of_videos().items() if value != usual.get(key)]
        reasons = [f"Not the model's default {', '.join(changed)}"] if changed else []
        plain = sum(not task.instruction.startswith("{") for task in tasks)
        if plain and self.traits.json_captions:
            reasons.append(
                f"This model expects JSON captions, and {plain} of {len(tasks)} instructions "
                "are plain text"
            )
        return [f"{reason}: not comparable with the paper." for reason in reasons]

    def is_checked(self, loading: Loading) -> bool:
        return self.has_safety_checker and loading.safety_checker

    def require_packages(self, loading: Loading) -> None:
        """A pipeline would notice only after loading its weights."""
        if missing := [pip for module, pip in self.traits.needs.items() if not find_spec(module)]:
            raise InputError(f"{self.name} needs more. Run: pip install {' '.join(missing)}")
        if self.is_checked(loading) and not find_spec("cosmos_guardrail"):
            raise InputError(
                f"{self.name} is configured to run NVIDIA's safety checker, which is not "
                "installed. Run: pip install cosmos_guardrail. Read NVIDIA's licence before you "
                "set safety_checker to false instead."
            )


def full_name(name: str) -> str:
    """A name is taken to be a folder, else a short name, else a Hub id."""
    if Path(name).is_dir():
        return str(Path(name).resolve())
    return SHORT_NAMES.get(name.casefold(), name)


def _wan_variant(name: str, transformer: dict[str, Any], index: ModelIndex) -> Traits:
    if index.expand_timesteps:
        return WAN_5B
    if transformer.get("in_channels") == transformer.get("out_channels"):
        raise InputError(f"{name} is a text-to-video model. Use an I2V or TI2V one.")
    return WAN_2_1 if transformer.get("image_dim") else WAN


def _revision(model: str, folder: Path) -> str:
    if not Path(model).is_absolute():
        return folder.name  # the Hub's cache names a snapshot after its commit

    def tail(file: Path) -> bytes:
        with file.open("rb") as weights:
            weights.seek(max(0, file.stat().st_size - TAIL_BYTES))
            return weights.read()

    return digest(*map(tail, sorted(folder.glob("*/*.safetensors"))))


def _required_file(model: str, name: str) -> Path:
    if file := _file_of(model, name):
        return file
    raise InputError(
        f"{model} is not a diffusers pipeline: it lacks {name}. Name a model's folder, a Hub id "
        f"that this machine can reach, or one of {', '.join(SHORT_NAMES)}."
    )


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
