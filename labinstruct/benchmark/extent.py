"""Whether some tasks are the whole benchmark."""

from collections.abc import Sequence

from labinstruct.benchmark.task import Level, Task

# Tasks and checklist items, as the paper counts them.
WHOLE = {Level.L1: (101, 1312), Level.L2: (103, 1917)}


def is_whole_benchmark(tasks: Sequence[Task]) -> bool:
    return all(_size([t for t in tasks if t.level is level]) == WHOLE[level] for level in Level)


def extent(tasks: Sequence[Task]) -> str:
    if is_whole_benchmark(tasks):
        return "The whole benchmark: 204 tasks with 3,229 items."
    count, items = _size(tasks)
    first = sum(task.level is Level.L1 for task in tasks)
    return (
        f"A subset, or other data: {count:,} tasks ({first:,} of Level 1) with {items:,} items. "
        "The whole benchmark has 204 (101) with 3,229."
    )


def _size(tasks: Sequence[Task]) -> tuple[int, int]:
    return len(tasks), sum(len(task.checklist) for task in tasks)
