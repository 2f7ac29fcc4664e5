"""The properties by which tasks are grouped: source video, discipline, domains and labels."""

import re
from typing import Any

from labinstruct.data.task import Task
from labinstruct.schema import fold

OFFICIAL_ID = re.compile(r"\d+_L[12]_(?P<source>\d+)_(?P<discipline>.+)", re.IGNORECASE)
SPEC_KEYS = ("source_video_id", "discipline", "domain", "labels", "synthetic")
NO = ("false", "no", "0")
UNSTATED = "unstated"
MODEL_LABELLED, APPROVED = "model-labelled", "approved"


def source_name(written: str) -> str:
    """Restore the leading zeros of a name such as `007`, which spreadsheets remove."""
    return f"{int(written):03}" if written.isdecimal() else written


def source_of(task: Task) -> str:
    """The video that a task was cut from. If the task names no video, this is its own id."""
    return source_name(stated(task, "source_video_id") or _from_id(task, "source") or task.id)


def states_source(task: Task) -> bool:
    """Whether the task says which recording it is from. `author` may know only a file's name."""
    is_named = stated(task, "source_video_id") or _from_id(task, "source")
    return bool(is_named) and fold(stated(task, "source_stated")) not in NO


def recording_name(task: Task) -> str:
    """The source's name, if it means the same in another folder. A number or a file's does not."""
    name = fold(stated(task, "source_video_id"))
    may_be_of_a_file = stated(task, "source_digest") and not stated(task, "source_stated")
    return name if states_source(task) and not (name.isdecimal() or may_be_of_a_file) else ""


def discipline_of(task: Task) -> str:
    return fold(stated(task, "discipline") or _from_id(task, "discipline") or UNSTATED)


def domains_of(task: Task) -> list[str]:
    names = (fold(name) for name in re.split(r"[|,;]", stated(task, "domain")))
    return [*dict.fromkeys(filter(None, names))] or [UNSTATED]


def is_model_labelled(task: Task) -> bool:
    return fold(stated(task, "labels")) == fold(MODEL_LABELLED)


def is_synthetic(task: Task) -> bool:
    """Whether an image model drew the task's first frame."""
    return fold(stated(task, "synthetic")) in ("true", "yes", "1")


def grouping_keys(task: Task) -> dict[str, Any]:
    """The part of the spec that this module reads."""
    return {fold(key): value for key, value in task.spec.items() if fold(key) in SPEC_KEYS}


def stated(task: Task, key: str) -> str:
    """The spec's value for `key` as text, or an empty string if there is none."""
    value = next((value for name, value in task.spec.items() if fold(name) == key), None)
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value).strip()


def _from_id(task: Task, part: str) -> str:
    return match[part] if (match := OFFICIAL_ID.fullmatch(task.id)) else ""
