"""The flags that choose a model's settings, and the GPUs that a dry run plans for."""

from pathlib import Path
from typing import Any

from labinstruct.cli.flags import flags_for, given
from labinstruct.errors import InputError
from labinstruct.eval.generating import resume_info_in
from labinstruct.models.base import Generator
from labinstruct.models.choosing import open_generator
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.settings import FrameCounts, GenerationSettings, LoadingSettings
from labinstruct.schema import nest, validate
from labinstruct.train.planning.hardware import Hardware

GenerationFlags: Any = flags_for(GenerationSettings)
LoadingFlags: Any = flags_for(LoadingSettings)
HostingFlags: Any = flags_for(Hosting, "hosted.")
HardwareFlags: Any = flags_for(Hardware)


def video_settings(video: Any) -> GenerationSettings:
    return validate(GenerationSettings, nest(FrameCounts.spelt_out(given(video)), "flags"), "flags")


def generator_of(
    model: str,
    lora: Path | None,
    settings: GenerationSettings,
    loading: Any,
    hosted: Any,
    videos: Path,
) -> Generator:
    """It goes on as the videos that are already in `videos` were made."""
    return open_generator(
        model,
        settings,
        lora,
        validate(LoadingSettings, given(loading), "flags"),
        validate(Hosting, given(hosted), "flags"),
        resume_info_in(videos),
    )


def hardware_of(flags: Any, dry_run: bool) -> Hardware:
    if given(flags) and not dry_run:
        names = ", ".join(f"--{name.replace('_', '-')}" for name in given(flags))
        raise InputError(
            f"{names} has an effect only with --dry-run. A launcher such as torchrun decides "
            "how many GPUs a run uses."
        )
    return validate(Hardware, given(flags), "flags")
