"""Evaluate a model. The names in `__all__` are public, and the modules are internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labinstruct.eval.scores import MeanScore, Scores
    from labinstruct.evaluating import evaluate

__all__ = ["MeanScore", "Scores", "evaluate"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that a command that only reads scores starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "evaluating" if name == "evaluate" else "eval.scores"
    return getattr(import_module(f"labinstruct.{home}"), name)
