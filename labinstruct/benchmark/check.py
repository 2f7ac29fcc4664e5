"""Everything that is wrong with a data folder, at once."""

from dataclasses import dataclass
from pathlib import Path

from labinstruct.benchmark.folder import read_tasks
from labinstruct.benchmark.sources import LIST, load_sources
from labinstruct.benchmark.task import Task
from labinstruct.errors import Problems


@dataclass(frozen=True)
class Findings:
    tasks: list[Task]
    """Those that can be read."""
    problems: list[str]
    without_first_frame: list[str]
    """No fault: the release comes without them."""


def check(folder: Path) -> Findings:
    problems = Problems()
    tasks = read_tasks(folder, problems)
    every_task_was_read = not problems.messages
    for task in tasks:
        if not task.instruction:
            problems.messages.append(f"The spec of {task.id} lacks prompt_for_gen. Add it.")
        if task.first_frame.is_file():
            with problems.collect():
                task.photo()
    if (folder / LIST).exists():
        with problems.collect():
            for source in load_sources(folder, tasks):
                # An unread task would make a sound annotation look too long.
                if every_task_was_read and source.tasks and (source.annotation or source.video):
                    with problems.collect():
                        source.cuts()
    return Findings(tasks, problems.messages, [t.id for t in tasks if not t.first_frame.is_file()])
