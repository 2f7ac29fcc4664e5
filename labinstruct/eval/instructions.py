"""Read other instructions for the same tasks from a file, for the prompt-rewriting baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from labinstruct.data.folder import short_list
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import read_json
from labinstruct.schema import fold
from labinstruct.sheets import NO_HEADING, read_records

COLUMN_ALIASES = {"task_id": "task|id", "instruction": "prompt|prompt_for_gen|caption"}


def with_instructions(tasks: Sequence[Task], file: Path) -> list[Task]:
    """Every task needs one, or the score would mix two methods. Other tasks' are ignored."""
    given: dict[str, str] = {}
    for task_id, text in _in_json(file) if file.suffix.lower() == ".json" else _in_table(file):
        if text and given.setdefault(fold(task_id), text) != text:
            raise InputError(f"{file} has two instructions for {task_id}. Remove one.")
    if missing := [task.id for task in tasks if fold(task.id) not in given]:
        raise InputError(
            f"{file} has no instruction for {short_list(missing)}. Add one for each task. "
            "To keep a task's own instruction, copy it there."
        )
    return [replace(task, instruction=given[fold(task.id)], is_rewritten=True) for task in tasks]


def _in_json(file: Path) -> Iterator[tuple[str, str]]:
    if not isinstance(document := read_json(file), dict):
        raise InputError(f'{file} should hold one object, as {{"task id": "instruction"}}.')
    for task_id, text in document.items():
        if not isinstance(text, str):
            raise InputError(f"{file}: the instruction for {task_id} is not a text. Quote it.")
        yield task_id, text.strip()


def _in_table(file: Path) -> Iterator[tuple[str, str]]:
    for line, row in read_records(file, list(COLUMN_ALIASES), aliases=COLUMN_ALIASES).items():
        # pandas numbers the rows in a first column that has no heading.
        is_row_number = next(iter(row)) == NO_HEADING and row[NO_HEADING].isdecimal()
        if row[NO_HEADING] and not is_row_number:
            raise InputError(
                f"{file}, line {line}: {row[NO_HEADING]!r:.60} is in a column without a heading. "
                "Put an instruction in quotes if it contains the separator."
            )
        yield row["task_id"], row["instruction"]
