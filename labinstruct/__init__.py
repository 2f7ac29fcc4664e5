"""Score lab-procedure videos against checklists, and fine-tune video models on that score.

The Python interface is the names in `__all__` of this package and of its packages `eval`,
`models`, `reward`, `sim` and `train`. Every other name is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labinstruct.data.folder import load_tasks
    from labinstruct.data.task import Task
    from labinstruct.errors import InputError, RunStopped
    from labinstruct.reward.checklist_reward import ChecklistReward, Rewards
    from labinstruct.reward.judges.api import ApiJudge
    from labinstruct.reward.judges.local import LocalJudge

__all__ = [
    "ApiJudge",
    "ChecklistReward",
    "InputError",
    "LocalJudge",
    "Rewards",
    "RunStopped",
    "Task",
    "load_tasks",
]

# Imported on first use, so that `labinstruct --help` stays quick.
_HOMES = {
    "ApiJudge": "reward.judges.api",
    "ChecklistReward": "reward.checklist_reward",
    "InputError": "errors",
    "LocalJudge": "reward.judges.local",
    "Rewards": "reward.checklist_reward",
    "RunStopped": "errors",
    "Task": "data.task",
    "load_tasks": "data.folder",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
