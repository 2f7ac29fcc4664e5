"""From a model's name to its family and its settings, without loading weights.

A family's file is imported only when one of its models is used. So this module does not import
torch, and a family that fails to import does not affect the others.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self, TypeVar

from labinstruct import plugins
from labinstruct.caveats import Caveat, label
from labinstruct.data.folder import spread
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import read_json, read_toml
from labinstruct.models import frozen_lora
from labinstruct.models.base import Family, ModelSpec, ResumeInfo
from labinstruct.models.frozen_lora import FrozenLora
from labinstruct.models.hub import file_of, is_folder
from labinstruct.models.identity import content_of, revision_of
from labinstruct.models.labels import departures
from labinstruct.models.negative_prompts import Published, read_negative_prompt
from labinstruct.models.settings import (
    MAX_PHOTOS_OPENED,
    GenerationParams,
    GenerationSettings,
    LoadingSettings,
)
from labinstruct.models.sizes import (
    KEPT_BY_A_CANVAS,
    KEPT_BY_A_CHOSEN_SIZE,
    MAX_SIDE,
    Size,
    in_shape_of,
    photo_size,
    same_area,
)
from labinstruct.models.usage import render_usage
from labinstruct.models.whole_inputs import marks_of_cuts
from labinstruct.schema import validate

# Name: (the transformer class that identifies its checkpoints, the family's import path).
FAMILIES = {
    "wan": ("WanTransformer3DModel", "labinstruct.models.families.wan:Wan"),
    "ltx": ("LTX2VideoTransformer3DModel", "labinstruct.models.families.ltx:Ltx"),
    "cosmos": ("Cosmos3OmniTransformer", "labinstruct.models.families.cosmos:Cosmos"),
    "minimax": ("MiniMaxH3Transformer3DModel", "labinstruct.models.families.minimax:MiniMax"),
    "lingbot": ("LingBotVideoTransformer3DModel", "labinstruct.models.families.lingbot:LingBot"),
}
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

FAMILY_KEY = "model.family (--family)"
FAMILY_METHODS = ("spec", "load", "generate", "encode", "flow")

G = TypeVar("G", bound=GenerationSettings)


@dataclass(frozen=True)
class Model:
    """A checkpoint at one revision, with its family and its default settings."""

    name: str
    """An absolute folder, or a Hub id."""
    revision: str
    """A Hub commit, or a quick name for a folder's weights. `content` covers all of a folder."""
    family: str
    """A built-in family's name, or the import path of a user's family without its folder."""
    family_code: str
    """A fingerprint of the code of a user's family. It is "" for a built-in family."""
    family_class: type[Family]
    spec: ModelSpec
    defaults: GenerationSettings
    """The spec's defaults, overridden by the checkpoint's generation.toml."""
    has_own_defaults: bool
    """Whether the checkpoint has a generation.toml."""
    same_area_families: tuple[str, ...]
    renames_loras: bool
    cuts_inputs: bool

    @classmethod
    def find(
        cls,
        name: str,
        revision: str | None = None,
        resume: ResumeInfo | None = None,
        family: str | None = None,
    ) -> Self:
        """Read a model's configuration files. Resumed work keeps its revision and its defaults."""
        name = full_name(name)
        if revision and is_folder(name):
            raise InputError(f"revision is {revision}, but {name} is a folder. Leave it out.")
        if resume and resume.model == name:
            revision = revision or resume.revision
        revision = _pin_revision(name, revision)
        if not (resume and (resume.model == name or resume.revision == revision)):  # it may move
            resume = ResumeInfo(name, revision, same_area_families=(), renames_loras=True)

        read_config = partial(_read_config, name, revision)
        if family and plugins.is_import_path(family):
            family_class = _import_users_family(family)
            code = plugins.code_fingerprint(family, FAMILY_KEY)
            family = plugins.without_folder(family)
        else:
            transformer = str(read_config("transformer/config.json").get("_class_name"))
            family = _choose_built_in_family(name, transformer, family)
            family_class, code = _import_built_in_family(family), ""

        try:
            spec = family_class.spec(read_config)
        except InputError as error:
            raise InputError(f"The family {family} cannot use {name}: {error}") from error
        if not isinstance(spec, ModelSpec):
            raise InputError(f"{family}.spec returned {spec!r}. It must return a ModelSpec.")
        own = file_of(name, "generation.toml", revision, required=False)
        defaults = _defaults(own, spec)
        return cls(
            name,
            revision,
            family,
            code,
            family_class,
            spec,
            defaults,
            bool(own),
            resume.same_area_families,
            resume.renames_loras,
            resume.cuts_inputs,
        )

    @cached_property
    def content(self) -> str | None:
        """A fingerprint of a folder's weights, configuration and tokenizer. A commit needs none."""
        return content_of(Path(self.name)) if is_folder(self.name) else None

    @property
    def commit(self) -> str | None:
        """The value to pass to `from_pretrained` as `revision`."""
        return None if is_folder(self.name) else self.revision

    @property
    def is_built_in(self) -> bool:
        return self.family in FAMILIES

    def read_config(self, file: str) -> dict[str, Any]:
        return _read_config(self.name, self.revision, file)

    def complete(self, chosen: G, prefix: str = "--", begun: GenerationSettings | None = None) -> G:
        """Fill in the defaults, and refuse illegal settings. Errors put `prefix` before a key.

        Work that was `begun` keeps its negative prompt, or its lack of one, unless one is chosen.
        """
        chosen = _with_negative_prompt_read(chosen, self.spec, prefix)
        settings = chosen.over(self.defaults)
        self.spec.check(settings, prefix)
        is_guided_alike = begun and (begun.guidance == 1) == (settings.guidance == 1)
        if begun and is_guided_alike and chosen.negative_prompt is None:
            return settings.model_copy(update={"negative_prompt": begun.negative_prompt})
        if not (vendors := self.prompt_to_download(settings)):
            return settings
        try:
            text = vendors.text()
        except InputError as error:
            raise InputError(f"{error} {_without_negative_prompt(prefix)}") from None
        return settings.model_copy(update={"negative_prompt": text})

    def prompt_to_download(self, settings: GenerationSettings) -> Published | None:
        """Return the vendor's negative prompt, if these settings need it and name no other."""
        vendors = self.spec.negative_prompt
        is_named = (settings.negative_prompt, settings.negative_prompt_file) != (None, None)
        if is_named or self.has_own_defaults or settings.over(self.defaults).guidance == 1:
            return None
        return vendors if isinstance(vendors, Published) else None

    def params(self, task: Task, settings: GenerationSettings) -> GenerationParams:
        size = self._size(task, settings, takes_photos_shape=not self.cuts_inputs)
        return GenerationParams.of(task, settings, size)

    def crops_a_photo(self, tasks: Sequence[Task], settings: GenerationSettings) -> bool:
        return self.cuts_inputs and any(
            self._size(task, settings, False) != self._size(task, settings, True)
            for task in spread(tasks, MAX_PHOTOS_OPENED)
        )

    def _size(self, task: Task, settings: GenerationSettings, takes_photos_shape: bool) -> Size:
        photo, multiple = photo_size(task.first_frame), self.spec.side_multiple
        if settings.width and settings.height:
            size, kept = (settings.width, settings.height), KEPT_BY_A_CHOSEN_SIZE
        else:
            canvas = same_area if self.family in self.same_area_families else self.spec.canvas
            width, height = (min(side, MAX_SIDE) for side in canvas(photo, multiple))
            # The canvas of a user's family may list the only sizes that its model can make.
            size, kept = (width, height), KEPT_BY_A_CANVAS if self.is_built_in else 0
        return in_shape_of(photo, size, multiple, kept) if takes_photos_shape else size

    def steps_by_transformer(self, settings: GenerationSettings) -> dict[str, range]:
        """Return the denoising steps that each transformer runs, for completed settings."""
        steps = range(settings.steps or 0)
        if not (self.spec.two_experts and self.spec.second_expert_start):
            return {"transformer": steps}
        start = self.spec.second_expert_start(self.read_config, settings)
        return {"transformer": steps[:start], "transformer_2": steps[start:]}

    def usage(self, settings: GenerationSettings, frozen: FrozenLora | None = None) -> str | None:
        """Render the model card's snippet for completed settings, if it can be a correct one."""
        if self.spec.usage is None:
            return None
        folder = frozen_lora.FOLDER if frozen else None
        loader = frozen.loader(self.renames_loras) if frozen else None
        snippet = render_usage(
            self.spec.usage, self.name, self.commit, settings, self.spec.two_experts, folder, loader
        )
        if frozen and not (loader and f'"{folder}"' in snippet):
            return None
        return snippet

    def caveats(self, tasks: Sequence[Task], settings: GenerationSettings) -> list[Caveat]:
        """Label what departs from the defaults, and mark begun work that cuts its inputs."""
        labels = map(label, departures(settings, self.defaults, self.spec))
        return [*labels, *marks_of_cuts(self, tasks, settings)]

    def is_checked(self, loading: LoadingSettings) -> bool:
        """Whether a safety checker will see the instructions and the videos."""
        return self.spec.check_safety_checker is not None and loading.safety_checker

    def require_packages(self, loading: LoadingSettings) -> None:
        """Name a missing package now. The pipeline would fail only after loading its weights."""
        if missing := [pip for module, pip in self.spec.packages.items() if not find_spec(module)]:
            raise InputError(
                f"{self.name} needs packages that are not installed. "
                f"Run: pip install {' '.join(missing)}"
            )
        if self.spec.check_safety_checker and loading.safety_checker:
            self.spec.check_safety_checker()


def full_name(name: str) -> str:
    """Resolve a name as a folder if one exists, else as a short name, else as a Hub id."""
    if Path(name).is_dir():
        return str(Path(name).resolve())
    return SHORT_NAMES.get(name.casefold(), name)


def _choose_built_in_family(model: str, transformer: str, chosen: str | None) -> str:
    detected = next((name for name, (kind, _) in FAMILIES.items() if kind == transformer), None)
    if not chosen:
        if detected is None:
            raise InputError(
                f"{model} holds a {transformer}, which belongs to no built-in family. Name a model "
                f"like one of {', '.join(SHORT_NAMES)}, or set {FAMILY_KEY} to your own family's "
                "file.py:Name."
            )
        return detected
    if chosen.casefold() not in FAMILIES:
        raise InputError(
            f"{FAMILY_KEY} is {chosen!r}, but there is no such family. Use one of "
            f"{', '.join(FAMILIES)}, or write your own as file.py:Name or package.module:Name."
        )
    if detected not in (None, chosen.casefold()):
        raise InputError(
            f"{FAMILY_KEY} is {chosen!r}, but {model} belongs to the family {detected}. "
            "Leave it out."
        )
    return chosen.casefold()


def _import_built_in_family(name: str) -> type[Family]:
    try:
        family: type[Family] = resolve_name(FAMILIES[name][1])
    except Exception as error:  # diffusers reports a failed import as a RuntimeError
        raise InputError(
            f"The model family {name} cannot be imported ({type(error).__name__}: {error}). "
            "Your diffusers or transformers may not have this model. In a clone of labinstruct, "
            'run: pip install --upgrade ".[train]"'
        ) from error
    return family


def _import_users_family(path: str) -> type[Family]:
    family: type[Family] = plugins.load_object(path, FAMILY_KEY)
    if not isinstance(family, type):
        raise InputError(f"{FAMILY_KEY} is {path!r}, which is not a class. Name a family's class.")
    # A class that inherits from the protocol also inherits its empty methods.
    defined = {name for base in family.__mro__ if base is not Family for name in vars(base)}
    required = ("lora_targets", "block_classes", *FAMILY_METHODS)
    if missing := [name for name in required if name not in defined]:
        raise InputError(
            f"{FAMILY_KEY} is {path!r}, but that class lacks {', '.join(missing)}. "
            "Add every member of labinstruct.models.Family."
        )
    for name in ("spec", "load"):
        if not isinstance(inspect.getattr_static(family, name), classmethod | staticmethod):
            raise InputError(
                f"{FAMILY_KEY} is {path!r}, but its {name} is not a class method. Add @classmethod."
            )
    return family


def _pin_revision(model: str, revision: str | None) -> str:
    """Check that the model is a diffusers pipeline, and return what identifies its weights."""
    folder = _required_file(model, "transformer/config.json", revision).parents[1]
    # The Hub's cache names a snapshot after its commit.
    revision = revision_of(folder) if is_folder(model) else folder.name
    if not file_of(model, "modular_model_index.json", revision, required=False):
        _required_file(model, "model_index.json", revision)
    return revision


def _read_config(model: str, revision: str, name: str) -> dict[str, Any]:
    file = _required_file(model, name, revision)
    if not isinstance(config := read_json(file), dict):
        raise InputError(f"{file} must hold a JSON object. Copy the model again.")
    return config


def _required_file(model: str, name: str, revision: str | None) -> Path:
    if file := file_of(model, name, revision):
        return file
    raise InputError(
        f"{model} is not a diffusers pipeline: it lacks {name}. Name a model's folder, a Hub id "
        f"that this machine can reach, or one of {', '.join(SHORT_NAMES)}."
    )


def _defaults(file: Path | None, spec: ModelSpec) -> GenerationSettings:
    defaults = spec.defaults
    if isinstance(spec.negative_prompt, str):
        defaults = GenerationSettings(negative_prompt=spec.negative_prompt).over(defaults)
    if file:
        own = validate(GenerationSettings, read_toml(file), file)
        own = _with_negative_prompt_read(own, spec, "", file.parent)
        # A checkpoint with its own settings keeps its scheduler's shift, unless they set one.
        defaults = own.over(defaults.model_copy(update={"shift": None}))
    return defaults


def _with_negative_prompt_read(
    settings: G, spec: ModelSpec, prefix: str, start: Path = Path()
) -> G:
    """Replace negative_prompt_file by its text, so that results do not depend on the file."""
    if settings.negative_prompt_file is None or "negative_prompt_file" in spec.unused:
        return settings
    file = start / Path(settings.negative_prompt_file).expanduser()
    if not (text := file.is_file() and read_negative_prompt(file)):
        raise InputError(
            f"The negative prompt's file {file} is {'empty' if file.is_file() else 'missing'}. "
            f"For the vendor's prompt, name no file. {_without_negative_prompt(prefix)}"
        )
    return settings.model_copy(update={"negative_prompt": text, "negative_prompt_file": None})


def _without_negative_prompt(prefix: str) -> str:
    table = prefix.removeprefix("--").replace("_", "-")
    return f"To go without a negative prompt, pass --{table}negative-prompt ''."
