"""What can be known of a model without loading its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self, TypeVar

from labinstruct.benchmark.task import Task
from labinstruct.caveats import (
    Caveat,
    not_comparable,
)
from labinstruct.errors import InputError
from labinstruct.files import digest, read_json, read_toml
from labinstruct.models.base import ResumeInfo
from labinstruct.models.hub import file_of, is_folder, require_access
from labinstruct.models.negative_prompts import InLibrary, Published, read_negative_prompt
from labinstruct.models.settings import GenerationParams, GenerationSettings, LoadingSettings
from labinstruct.models.traits import COSMOS, LINGBOT, LTX, MINIMAX, WAN, WAN_2_1, WAN_5B, ModelSpec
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
# Of the default settings. The first had no negative prompts, and ran Wan 2.2 5B at about 480p.
EDITION = 2
GUARDRAIL_WEIGHTS = ("nvidia/Cosmos-1.0-Guardrail", "face_blur_filter/Resnet50_Final.pth")

G = TypeVar("G", bound=GenerationSettings)


class ModelIndex(Record):
    """With the defaults of the pipelines that read these keys."""

    expand_timesteps: bool = False
    boundary_ratio: float | None = None
    enable_safety_checker: bool = True


@dataclass(frozen=True)
class Model:
    name: str
    """An absolute folder, or a Hub id."""
    revision: str
    """Changes when other weights take the same name."""
    defaults: GenerationSettings
    spec: ModelSpec
    index: ModelIndex
    edition: int
    """Of the defaults."""

    @classmethod
    def find(cls, name: str, revision: str | None = None, begun: ResumeInfo | None = None) -> Self:
        """Work that has `begun` with this model goes on with its revision and its defaults."""
        name = full_name(name)
        if revision and is_folder(name):
            raise InputError(f"revision is {revision}, but {name} is a folder. Leave it out.")
        edition = EDITION
        if begun and begun.model == name:
            revision, edition = revision or begun.revision, begun.edition

        transformer = _required_file(name, "transformer/config.json", revision)
        revision = _revision(name, transformer.parents[1])
        config = read_json(transformer)
        kind = config.get("_class_name") if isinstance(config, dict) else None
        if (spec := TRAITS_BY_TRANSFORMER.get(str(kind))) is None:
            raise InputError(
                f"{name} holds a {kind}. Name a model like one of {', '.join(SHORT_NAMES)}."
            )

        index_name = "modular_model_index.json" if spec is MINIMAX else "model_index.json"
        index_file = _required_file(name, index_name, revision)
        index = validate(ModelIndex, read_json(index_file), index_file)
        if spec is WAN:
            spec = _wan_variant(name, config, index)
        defaults = spec.paper
        if isinstance(spec.negative_prompt, InLibrary) and edition > 1:
            defaults = GenerationSettings(negative_prompt=spec.negative_prompt.text).over(defaults)
        if own := file_of(name, "generation.toml", revision, required=False):
            # A model with settings of its own keeps its scheduler, unless they say otherwise.
            without_shift = defaults.model_copy(update={"shift": None})
            settings = validate(GenerationSettings, read_toml(own), own)
            defaults = _with_file_read(settings, spec, "", own.parent).over(without_shift)
        return cls(name, revision, defaults, spec, index, edition)

    @property
    def commit(self) -> str | None:
        """What to pass to a loader as `revision`."""
        return None if is_folder(self.name) else self.revision

    def complete(self, chosen: G, prefix: str = "--") -> G:
        """Fill in the defaults, and refuse what this model cannot do."""
        settings = _with_file_read(chosen, self.spec, prefix).over(self.defaults)
        self.spec.check(settings, prefix)
        return settings

    def params(self, task: Task, settings: GenerationSettings) -> GenerationParams:
        canvas = self.spec.canvas
        if self.edition == 1 and self.spec.first_canvas:
            canvas = self.spec.first_canvas
        return GenerationParams.of(task, settings, self.spec.side_multiple, canvas)

    def caveats(self, tasks: Sequence[Task], settings: GenerationSettings) -> list[Caveat]:
        """What to know before setting the scores beside the paper's."""
        usual = self.defaults.of_videos()
        changed = [key for key, value in settings.of_videos().items() if value != usual.get(key)]
        if self.spec.negative_prompt:  # which is judged by the vendor's
            changed = [key for key in changed if key != "negative_prompt"]
        reasons = [f"Not the model's default {', '.join(changed)}"] if changed else []
        if self.lacks_vendors_negative_prompt(settings):
            reasons.append("Not the vendor's negative prompt")
        plain = sum(not task.instruction.startswith("{") for task in tasks)
        if plain and self.spec.json_captions:
            reasons.append(
                f"This model expects JSON captions, and {plain} of {len(tasks)} instructions "
                "are plain text"
            )
        return [not_comparable(reason) for reason in reasons]

    def lacks_vendors_negative_prompt(self, settings: GenerationSettings) -> bool:
        vendors = self.spec.negative_prompt
        if vendors is None or settings.guidance == 1:
            return False
        return not vendors.matches(settings.negative_prompt or "")

    def is_checked(self, loading: LoadingSettings) -> bool:
        return self.spec is COSMOS and self.index.enable_safety_checker and loading.safety_checker

    def require_packages(self, loading: LoadingSettings) -> None:
        """A pipeline would notice only after loading its weights."""
        if missing := [pip for module, pip in self.spec.needs.items() if not find_spec(module)]:
            raise InputError(f"{self.name} needs more. Run: pip install {' '.join(missing)}")
        if self.is_checked(loading):
            if not find_spec("cosmos_guardrail"):
                raise InputError(
                    f"{self.name} is configured to run NVIDIA's safety checker, which is not "
                    "installed. Run: pip install cosmos_guardrail. Read NVIDIA's licence before "
                    "you set safety_checker to false instead."
                )
            require_access(*GUARDRAIL_WEIGHTS)


def full_name(name: str) -> str:
    """A name is taken to be a folder, else a short name, else a Hub id."""
    if Path(name).is_dir():
        return str(Path(name).resolve())
    return SHORT_NAMES.get(name.casefold(), name)


def _wan_variant(name: str, transformer: dict[str, Any], index: ModelIndex) -> ModelSpec:
    if index.expand_timesteps:
        return WAN_5B
    if transformer.get("in_channels") == transformer.get("out_channels"):
        raise InputError(f"{name} is a text-to-video model. Use an I2V or TI2V one.")
    return WAN_2_1 if transformer.get("image_dim") else WAN


def _revision(model: str, folder: Path) -> str:
    if not is_folder(model):
        return folder.name  # the Hub's cache names a snapshot after its commit

    def tail(file: Path) -> bytes:
        with file.open("rb") as weights:
            weights.seek(max(0, file.stat().st_size - TAIL_BYTES))
            return weights.read()

    return digest(*map(tail, sorted(folder.glob("*/*.safetensors"))))


def _required_file(model: str, name: str, revision: str | None) -> Path:
    if file := file_of(model, name, revision):
        return file
    raise InputError(
        f"{model} is not a diffusers pipeline: it lacks {name}. Name a model's folder, a Hub id "
        f"that this machine can reach, or one of {', '.join(SHORT_NAMES)}."
    )


def _with_file_read(settings: G, spec: ModelSpec, prefix: str, start: Path = Path()) -> G:
    """The text replaces the file's name, so that what is recorded does not depend on the file."""
    if settings.negative_prompt_file is None or "negative_prompt_file" in spec.unused:
        return settings
    file = start / Path(settings.negative_prompt_file).expanduser()
    if not file.is_file():
        vendors = spec.negative_prompt
        where = f"The vendor's is {vendors.where}. " if isinstance(vendors, Published) else ""
        flag = "--negative-prompt" if prefix == "--" else f"--{prefix}negative-prompt"
        raise InputError(
            f"The negative prompt's file {file} is missing. {where}"
            f"To go without one, pass {flag} ''."
        )
    text = read_negative_prompt(file)
    return settings.model_copy(update={"negative_prompt": text, "negative_prompt_file": None})
