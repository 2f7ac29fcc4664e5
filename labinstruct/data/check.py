"""Find all the problems of a data folder in one pass."""

from dataclasses import dataclass
from pathlib import Path

from labinstruct.data.folder import read_tasks
from labinstruct.data.sources import SOURCE_LIST, load_sources
from labinstruct.data.task import Task
from labinstruct.errors import Problems


@dataclass(frozen=True)
class CheckResult:
    tasks: list[Task]
    """The tasks that could be read."""
    problems: list[str]
    without_first_frame: list[str]
    """These are not problems, because the official release has no first frames."""


def check(folder: Path) -> CheckResult:
    problems = Problems()
    tasks = read_tasks(folder, problems)
    every_task_was_read = not problems.messages
    for task in tasks:
        if not task.instruction:
            problems.messages.append(f"The spec of {task.id} lacks prompt_for_gen. Add it.")
        if task.first_frame.is_file():
            with problems.collect():
                task.photo()
    if (folder / SOURCE_LIST).exists():
        with problems.collect():
            for source in load_sources(folder, tasks):
                # If a task is unreadable, a correct annotation seems to have too many rows.
                if every_task_was_read and source.tasks and (source.annotation or source.video):
                    with problems.collect():
                        source.cuts()
    return CheckResult(
        tasks, problems.messages, [t.id for t in tasks if not t.first_frame.is_file()]
    )
