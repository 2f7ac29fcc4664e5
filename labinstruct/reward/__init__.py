"""Judge a video against its task's checklist, and compute the paper's score from the verdicts.

The names in `__all__` are the public types for writing a judge or a reward term. The modules in
this package are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labinstruct.data.task import Dimension, Importance, Item
    from labinstruct.reward.judges import Identity, Judge
    from labinstruct.reward.scoring import Score, score
    from labinstruct.reward.verdicts import Answer, JudgeError, Verdict
    from labinstruct.video.sampling import Frames

__all__ = [
    "Answer",
    "Dimension",
    "Frames",
    "Identity",
    "Importance",
    "Item",
    "Judge",
    "JudgeError",
    "Score",
    "Verdict",
    "score",
]

# Each name is imported on first use, so that scoring does not load the video libraries.
_MODULES = {
    "Answer": "labinstruct.reward.verdicts",
    "Dimension": "labinstruct.data.task",
    "Frames": "labinstruct.video.sampling",
    "Identity": "labinstruct.reward.judges",
    "Importance": "labinstruct.data.task",
    "Item": "labinstruct.data.task",
    "Judge": "labinstruct.reward.judges",
    "JudgeError": "labinstruct.reward.verdicts",
    "Score": "labinstruct.reward.scoring",
    "Verdict": "labinstruct.reward.verdicts",
    "score": "labinstruct.reward.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
