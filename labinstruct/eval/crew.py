"""What evaluation needs of the processes of a job, without torch."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from labinstruct.benchmark.task import Task
from labinstruct.eval.generating import video_path
from labinstruct.models.generator import Generator

T = TypeVar("T")


class Crew(Protocol):
    count: int
    is_main: bool

    def share(self, items: Sequence[T], cost: Callable[[T], float]) -> list[T]: ...

    def from_main(self, make: Callable[[], T]) -> T: ...

    def close(self) -> None:
        """Once all have got here."""


class Alone:
    count = 1
    is_main = True

    def share(self, items: Sequence[T], cost: Callable[[T], float]) -> list[T]:
        return list(items)

    def from_main(self, make: Callable[[], T]) -> T:
        return make()

    def close(self) -> None:
        pass


def own_tasks(
    crew: Crew, generator: Generator, tasks: Sequence[Task], folders: Sequence[Path]
) -> list[Task]:
    """An even share of the frames that `folders` still lack. One process counts them for all."""
    if crew.count == 1:
        return list(tasks)

    def frames_to_make(task: Task) -> int:
        missing = sum(not video_path(folder, task).exists() for folder in folders)
        return missing * generator.shot(task).frames

    frames = crew.from_main(lambda: {task.id: frames_to_make(task) for task in tasks})
    return crew.share(tasks, lambda task: 1 + frames[task.id])  # a video that exists is yet judged
