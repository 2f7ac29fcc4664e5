"""Read a data folder in the official layout."""

import os
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AliasChoices, Field, field_validator

from labinstruct.data.task import Item, Level, Task, refuse_repeats
from labinstruct.errors import InputError, Problems
from labinstruct.files import read_json
from labinstruct.schema import Record, fold, validate

MAX_ITEMS = 500
PICTURE_SUFFIXES = (
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".heif",
    ".heic",
    ".webp",
    ".png",
    ".jpeg",
    ".jpg",
)


class SpecFile(Record):
    task_id: str | None = None
    split: Level | None = None
    prompt_for_gen: str | None = None
    initial_image: str | None = Field(
        None, validation_alias=AliasChoices("initial_image", "initial_frame")
    )


class BilingualItem(Item):
    question_zh: Any = None


class ChecklistFile(Record):
    task_id: str | None = None
    task_level: Level | None = None
    items: list[BilingualItem] = Field(
        min_length=1, max_length=MAX_ITEMS, validation_alias=AliasChoices("items", "qa_items")
    )

    @field_validator("items")
    @classmethod
    def _ids_are_unique(cls, items: list[BilingualItem]) -> list[BilingualItem]:
        refuse_repeats(item.qa_id for item in items)
        return items

    @property
    def checklist(self) -> tuple[Item, ...]:
        """The items without their Chinese text, which is in neither prompts nor cache keys."""
        return tuple(Item.model_construct(**dict(item)) for item in self.items)

    @property
    def chinese(self) -> dict[str, str]:
        return {item.qa_id: str(item.question_zh) for item in self.items if item.question_zh}


F = TypeVar("F", SpecFile, ChecklistFile)


def load_tasks(folder: str | os.PathLike[str], level: str | None = None) -> list[Task]:
    """Read the tasks of a data folder, sorted by id. `level` selects only "L1" or only "L2"."""
    problems = Problems()
    tasks = read_tasks(Path(folder), problems)
    problems.raise_if_any()
    return of_level(tasks, level, folder)


def of_level(tasks: Sequence[Task], level: str | None, source: object) -> list[Task]:
    if level is not None and fold(level) not in map(fold, Level):
        raise InputError(f"level is {level!r}. Use L1 or L2.")
    if not (chosen := [task for task in tasks if level is None or task.level is Level(level)]):
        raise InputError(f"{source} has no {level} task. Choose the other level, or other data.")
    return chosen


def read_tasks(folder: Path, problems: Problems) -> list[Task]:
    """Return the tasks that can be read, and add the errors of the others to `problems`."""
    root = folder.absolute()
    specs = _files_by_task(root / "specs", ["_spec.json"])
    checklists = _files_by_task(root / "checklists", ["_qa.json"])
    photos = _files_by_task(root / "first_frames", PICTURE_SUFFIXES)
    if not specs:
        raise InputError(
            f"{folder} is not a data folder: it has no specs/<task>_spec.json. "
            "Name the folder that holds specs/ and checklists/."
        )
    tasks = []
    for id_ in sorted(specs.keys() | checklists.keys()):
        spec_path = specs.get(id_, root / "specs" / f"{id_}_spec.json")
        checklist_path = checklists.get(id_, root / "checklists" / f"{id_}_qa.json")
        written = spec = checklist = None
        with problems.collect():
            written = _read_task_file(spec_path, id_)
            spec = _check_task_id(id_, validate(SpecFile, written, spec_path), spec_path)
        with problems.collect():
            listed = _read_task_file(checklist_path, id_)
            checklist = _check_task_id(
                id_, validate(ChecklistFile, listed, checklist_path), checklist_path
            )
        if spec and checklist:
            with problems.collect():
                task = Task(
                    id=id_,
                    level=_level(id_, spec, checklist, spec_path),
                    instruction=spec.prompt_for_gen or "",
                    checklist=checklist.checklist,
                    first_frame=_first_frame(id_, spec, spec_path, photos.get(id_)),
                    spec=written or {},
                    chinese=checklist.chinese,
                )
                tasks.append(task)
    return tasks


def prepared(tasks: Sequence[Task]) -> list[Task]:
    """The tasks whose first frame exists."""
    if not (ready := [task for task in tasks if task.first_frame.is_file()]):
        raise InputError(
            f"No task has its first frame. For example, {tasks[0].first_frame} is missing. "
            "`labinstruct data prepare` cuts the official ones from their source videos."
        )
    return ready


def reference_clip(folder: Path, task: Task) -> Path:
    return folder / "video_clips" / f"{task.id}.mp4"


def require_inputs(tasks: Sequence[Task]) -> None:
    """Refuse tasks from which no video can be generated, before any model is loaded."""
    if no_instruction := [task.id for task in tasks if not task.instruction]:
        raise InputError(
            f"prompt_for_gen is missing from the spec of {short_list(no_instruction)}. Add it."
        )
    if absent := [str(task.first_frame) for task in tasks if not task.first_frame.is_file()]:
        raise InputError(
            f"The first frame of {len(absent)} of {len(tasks)} tasks is missing: "
            f"{short_list(absent)}. `labinstruct data prepare` cuts the official ones from their "
            "source videos. To continue with the other tasks, pass --only-prepared, or set "
            "data.only_prepared in a recipe."
        )
    for task in tasks:
        task.photo()


def spread(tasks: Sequence[Task], limit: int | None) -> list[Task]:
    """Choose at most `limit` tasks, evenly spaced within each level. The choice is not random."""
    if limit is None or limit >= len(tasks):
        return list(tasks)
    first, second = ([task for task in tasks if task.level is level] for level in Level)
    from_second = min(len(second), max(limit // 2, limit - len(first)))
    quotas = ((first, limit - from_second), (second, from_second))
    return [pool[i * len(pool) // quota] for pool, quota in quotas for i in range(quota)]


def short_list(names: Sequence[str], shown: int = 5) -> str:
    """The first few names for a message, as in "a, b and 3 more"."""
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(islice(names, shown)) + rest


def _files_by_task(folder: Path, endings: Iterable[str]) -> dict[str, Path]:
    """Skip hidden files, such as `._*` from macOS. If several endings match, the last is used."""
    return {
        path.name[: -len(ending)]: path
        for ending in endings
        for path in folder.glob("[!.]*")
        if path.name.lower().endswith(ending)
    }


def _read_task_file(path: Path, task_id: str) -> Any:
    if not path.exists():
        raise InputError(f"{path} is missing for {task_id}. A task needs a spec and a checklist.")
    return read_json(path)


def _check_task_id(task_id: str, file: F, path: Path) -> F:
    if file.task_id and fold(file.task_id) != fold(task_id):
        raise InputError(f"{path}: task_id is {file.task_id!r}. Make it match the file's name.")
    return file


def _level(task_id: str, spec: SpecFile, checklist: ChecklistFile, spec_path: Path) -> Level:
    stated = {level for level in (spec.split, checklist.task_level) if level}
    levels = stated or {level for level in Level if level in task_id.upper().split("_")}
    if len(levels) != 1:
        raise InputError(
            f"{spec_path}: split must be L1 or L2, and the same as task_level in {task_id}_qa.json."
        )
    return levels.pop()


def _first_frame(task_id: str, spec: SpecFile, spec_path: Path, photo: Path | None) -> Path:
    usual = spec_path.parent.parent / "first_frames" / f"{task_id}.jpg"
    # normpath, not resolve: in a Hub cache, specs are symbolic links into another folder.
    relative = (spec.initial_image or str(usual)).replace("\\", "/")
    named = Path(os.path.normpath(spec_path.parent / relative))
    # <task>.png may replace a missing <task>.jpg, but not a missing file with another name.
    return photo if photo and not named.is_file() and named.stem == task_id else named
