"""Open the generator for `--model`: a hosted model, or a local pipeline, which needs torch."""

from pathlib import Path

from labinstruct.distributed.world import ALONE, World
from labinstruct.errors import InputError
from labinstruct.extras import require_extra
from labinstruct.models.base import Generator, ResumeInfo
from labinstruct.models.hosted.generator import HostedGenerator
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.hosted.vendors import VENDORS
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationSettings, LoadingSettings
from labinstruct.schema import Settings


def is_hosted(name: str) -> bool:
    return name.casefold() in VENDORS


def open_generator(
    name: str,
    settings: GenerationSettings,
    lora: Path | None,
    loading: LoadingSettings,
    hosting: Hosting,
    resume: ResumeInfo | None = None,
    world: World = ALONE,
) -> Generator:
    """Refuse what the model cannot do, before any weights load or any job is paid for."""
    if is_hosted(name):
        if lora:
            raise InputError(f"--lora is {lora}, but {name} is hosted and takes no adapter.")
        _refuse_unused(loading, "--", f"{name} is hosted")
        return HostedGenerator.open(
            name.casefold(), settings, hosting, bool(resume and resume.cuts_inputs)
        )

    _refuse_unused(hosting, "--hosted.", f"{name} is not {' or '.join(VENDORS)}")
    require_extra("train", "Generating videos")
    model = Model.find(name, loading.revision, resume, loading.family)
    settings = model.complete(settings, begun=resume.video if resume else None)

    from labinstruct.models.pipeline_generator import PipelineGenerator

    return PipelineGenerator.open(model, settings, lora, loading, world)


def _refuse_unused(settings: Settings, prefix: str, reason: str) -> None:
    if given := settings.model_dump(exclude_defaults=True):
        flags = ", ".join(prefix + key.replace("_", "-") for key in given)
        raise InputError(f"{flags} would have no effect, since {reason}. Leave it out.")
