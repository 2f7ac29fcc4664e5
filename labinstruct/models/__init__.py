"""Image-to-video models: how they are found, loaded and run.

The names in `__all__` are what the author of a model family needs (see docs/extending.md). The
modules of this package are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labinstruct.models.base import Family, Flow, GenerationFailed, ModelSpec
    from labinstruct.models.settings import GenerationParams, GenerationSettings, LoadingSettings
    from labinstruct.video.clip import Clip

__all__ = [
    "Clip",
    "Family",
    "Flow",
    "GenerationFailed",
    "GenerationParams",
    "GenerationSettings",
    "LoadingSettings",
    "ModelSpec",
]

# Imported on first use, because importing any module of this package runs this file.
_HOMES = {
    "Clip": "video.clip",
    "Family": "models.base",
    "Flow": "models.base",
    "GenerationFailed": "models.base",
    "GenerationParams": "models.settings",
    "GenerationSettings": "models.settings",
    "LoadingSettings": "models.settings",
    "ModelSpec": "models.base",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"labinstruct.{_HOMES[name]}"), name)
