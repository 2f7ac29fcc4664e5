"""The training tasks that another trainer may name, by id or by instruction."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from labinstruct.data.download import is_official
from labinstruct.data.folder import load_tasks, short_list
from labinstruct.data.leaks import Split, find_leaks
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.video.pictures import read_photo

ALLOW = "To use them anyway, pass --allow-leaks, or allow_leaks=True in Python."
COMPARED_SIZE, CELLS = (512, 512), (16, 16)
# The largest difference of a cell between a photo and its resized copy, on a scale of 0 to 255.
MAX_DIFFERENCE = 48


class KnownTasks:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self.all = tasks
        self._by_name: dict[str, list[Task]] = defaultdict(list)
        for task in tasks:
            self._by_name[task.instruction].append(task)
        self._by_name |= {task.id: [task] for task in tasks}

    @classmethod
    def of(cls, data: Path, allow_leaks: bool, test: Split | None = None) -> Self:
        """Refuse test tasks, since another trainer has no leak guard."""
        tasks = load_tasks(data)
        if allow_leaks:
            return cls(tasks)
        if is_official(data, tasks):
            raise InputError(
                f"{data} holds the benchmark's test tasks, and a model that trains on them has no "
                f"valid score. Make training tasks with `labinstruct author`. {ALLOW}"
            )
        if test and (leaks := find_leaks(Split(tasks, data), {"test": test})).pairs:
            raise InputError(f"Tasks of {data} share material with test:\n{leaks}\n{ALLOW}")
        return cls(tasks)

    def find(self, name: object, photo: Callable[[], Image.Image] | None = None) -> Task:
        """`photo` reads the first frame that the trainer used. It decides between equal names."""
        if not (fitting := self._by_name.get(str(name).strip())):
            remedy = "Check both." if self.all else "Pass data=FOLDER, or Task objects."
            raise InputError(f"No task has the id or the instruction {name!r:.200}. {remedy}")
        if len(fitting) > 1 and photo:
            fitting = _begun_with(photo(), fitting) or fitting
        if len(fitting) > 1:
            raise InputError(
                f"The instruction {name!r:.200} fits {short_list([t.id for t in fitting])}, and no "
                "photo tells them apart. Name the task by its id, or send its photo."
            )
        return fitting[0]


def _begun_with(photo: Image.Image, tasks: Sequence[Task]) -> list[Task]:
    """The task whose photo is clearly the nearest, if there is one."""
    photo.thumbnail(COMPARED_SIZE)
    own = np.array([_resized(task.first_frame, photo.size) for task in tasks])
    differences = np.abs(own - _cells(photo)).max(axis=2).min(axis=1)
    least = differences.min()
    rivals = {tasks[int(n)].checklist for n in np.flatnonzero(differences <= 2 * least + 2)}
    return (
        [tasks[int(differences.argmin())]] if least <= MAX_DIFFERENCE and len(rivals) == 1 else []
    )


@lru_cache(maxsize=2**14)
def _resized(path: Path, size: tuple[int, int]) -> NDArray[np.int16]:
    """A trainer either stretches or crops a photo to its video's size."""
    photo, lanczos = read_photo(path, max(size)), Image.Resampling.LANCZOS
    return np.array(
        [_cells(photo.resize(size, lanczos)), _cells(ImageOps.fit(photo, size, lanczos))]
    )


def _cells(picture: Image.Image) -> NDArray[np.int16]:
    return np.asarray(picture.resize(CELLS, Image.Resampling.BOX), np.int16).ravel()
