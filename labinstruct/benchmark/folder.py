"""Read a data folder in the official layout."""

import os
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from pydantic import AliasChoices, Field, field_validator

from labinstruct.benchmark.task import Item, Level, Task, refuse_repeats
from labinstruct.errors import InputError
from labinstruct.files import read_json
from labinstruct.schema import Record, fold, validate

MAX_ITEMS = 500
PICTURE_SUFFIXES = (".webp", ".png", ".jpeg", ".jpg")


class SpecFile(Record):
    task_id: str | None = None
    split: Level | None = None
    prompt_for_gen: str | None = None
    initial_image: str | None = Field(
        None, validation_alias=AliasChoices("initial_image", "initial_frame")
    )


class ChecklistFile(Record):
    task_id: str | None = None
    task_level: Level | None = None
    items: list[Item] = Field(
        min_length=1, max_length=MAX_ITEMS, validation_alias=AliasChoices("items", "qa_items")
    )

    @field_validator("items")
    @classmethod
    def _ids_are_unique(cls, items: list[Item]) -> list[Item]:
        refuse_repeats(item.qa_id for item in items)
        return items


def load_tasks(folder: str | os.PathLike[str], level: str | None = None) -> list[Task]:
    """The tasks of a data folder in order of id: all, or those of level "L1" or "L2"."""
    if level is not None and fold(level) not in map(fold, Level):
        raise InputError(f"level is {level!r}. Use L1 or L2.")
    root = Path(folder).absolute()
    specs = _files_by_task(root / "specs", ["_spec.json"])
    checklists = _files_by_task(root / "checklists", ["_qa.json"])
    if not specs:
        raise InputError(
            f"{folder} is not a data folder: it has no specs/<task>_spec.json. "
            "Name the folder that holds specs/ and checklists/."
        )
    if unpaired := sorted(specs.keys() ^ checklists.keys()):
        raise InputError(
            f"{folder}: each task needs both specs/<task>_spec.json and "
            f"checklists/<task>_qa.json. One is missing for {some(unpaired)}."
        )
    photos = _files_by_task(root / "first_frames", PICTURE_SUFFIXES)
    tasks = [_read_task(id_, specs[id_], checklists[id_], photos.get(id_)) for id_ in sorted(specs)]
    if level is not None and not (tasks := [t for t in tasks if t.level is Level(level)]):
        raise InputError(f"{folder} has no {level} task.")
    return tasks


def require_inputs(tasks: Sequence[Task]) -> None:
    """Refuse tasks from which no video can be generated, before any model is loaded."""
    if silent := [task.id for task in tasks if not task.instruction]:
        raise InputError(f"prompt_for_gen is missing from the spec of {some(silent)}. Add it.")
    if absent := [str(task.first_frame) for task in tasks if not task.first_frame.is_file()]:
        raise InputError(
            f"The first frame of {len(absent)} of {len(tasks)} tasks is missing: {some(absent)}. "
            "The official release has none; they are cut from its source videos."
        )
    for task in tasks:
        task.photo()


def spread(tasks: Sequence[Task], limit: int | None) -> list[Task]:
    """At most `limit` tasks, evenly spaced within each level and always the same ones."""
    if limit is None or limit >= len(tasks):
        return list(tasks)
    first, second = ([task for task in tasks if task.level is level] for level in Level)
    from_second = min(len(second), max(limit // 2, limit - len(first)))
    quotas = ((first, limit - from_second), (second, from_second))
    return [pool[i * len(pool) // quota] for pool, quota in quotas for i in range(quota)]


def some(names: Sequence[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(islice(names, shown)) + rest


def _files_by_task(folder: Path, endings: Iterable[str]) -> dict[str, Path]:
    """Hidden files, such as the `._*` of macOS, are no tasks. The last ending wins."""
    return {
        path.name[: -len(ending)]: path
        for ending in endings
        for path in folder.glob("[!.]*")
        if path.name.lower().endswith(ending)
    }


def _read_task(task_id: str, spec_path: Path, checklist_path: Path, photo: Path | None) -> Task:
    written = read_json(spec_path)
    spec = validate(SpecFile, written, spec_path)
    checklist = validate(ChecklistFile, read_json(checklist_path), checklist_path)
    for path, claimed in ((spec_path, spec.task_id), (checklist_path, checklist.task_id)):
        if claimed and fold(claimed) != fold(task_id):
            raise InputError(f"{path}: task_id is {claimed!r}. Make it match the file's name.")

    stated = {level for level in (spec.split, checklist.task_level) if level}
    levels = stated or {level for level in Level if level in task_id.upper().split("_")}
    if len(levels) != 1:
        raise InputError(
            f"{spec_path}: split must be L1 or L2, and the same as task_level in {checklist_path}."
        )

    usual = spec_path.parent.parent / "first_frames" / f"{task_id}.jpg"
    # normpath, not resolve: in a Hub cache, specs are symbolic links into another folder.
    relative = (spec.initial_image or str(usual)).replace("\\", "/")
    named = Path(os.path.normpath(spec_path.parent / relative))
    # A picture of another type may stand in for <task>.jpg, but not for a file of another name.
    first_frame = photo if photo and not named.is_file() and named.stem == task_id else named
    return Task(
        id=task_id,
        level=levels.pop(),
        instruction=spec.prompt_for_gen or "",
        checklist=tuple(checklist.items),
        first_frame=first_frame,
        spec=written,
    )
