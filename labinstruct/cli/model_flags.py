"""The flags with which `generate` and `eval` choose a model's settings."""

from pathlib import Path
from typing import Any

from labinstruct.cli.flags import flags_for, given
from labinstruct.models.choosing import open_generator
from labinstruct.models.generation import FrameCounts, Generation
from labinstruct.models.generator import Generator
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.loading import Loading
from labinstruct.schema import nest, validate

GenerationFlags: Any = flags_for(Generation)
LoadingFlags: Any = flags_for(Loading)
HostingFlags: Any = flags_for(Hosting, "hosted.")


def generator_of(model: str, lora: Path | None, video: Any, loading: Any, hosted: Any) -> Generator:
    return open_generator(
        model,
        validate(Generation, nest(FrameCounts.spelt_out(given(video)), "flags"), "flags"),
        lora,
        validate(Loading, given(loading), "flags"),
        validate(Hosting, given(hosted), "flags"),
    )
