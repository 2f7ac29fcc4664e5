"""How a set of tasks compares with the whole benchmark, in size and in composition."""

from collections import Counter
from collections.abc import Mapping, Sequence

from labinstruct.data.task import Dimension, Importance, Level, Task

# The numbers of tasks and of checklist items, as the paper counts them.
BENCHMARK_SIZE = {Level.L1: (101, 1312), Level.L2: (103, 1917)}
# The paper has no counts by dimension or importance. These come from the three tasks on GitHub.
RELEASED_ITEMS = dict(zip([*Dimension, *Importance], (4, 8, 19, 7, 5, 4, 29, 18, 0), strict=True))


def is_whole_benchmark(tasks: Sequence[Task]) -> bool:
    return all(
        _size([task for task in tasks if task.level is level]) == BENCHMARK_SIZE[level]
        for level in Level
    )


def describe_coverage(tasks: Sequence[Task]) -> str:
    """A note that says whether these tasks are the whole benchmark."""
    if is_whole_benchmark(tasks):
        return "The whole benchmark: 204 tasks with 3,229 items."
    count, items = _size(tasks)
    level_1 = sum(task.level is Level.L1 for task in tasks)
    return (
        f"A subset, or other data: {count:,} tasks ({level_1:,} of Level 1) with {items:,} items. "
        "The whole benchmark has 204 (101) with 3,229."
    )


def mix(tasks: Sequence[Task]) -> dict[str, dict[str, float]]:
    """The percentages of tasks by level, and of checklist items by dimension and importance."""
    counts: Counter[str] = Counter(task.level for task in tasks)
    for task in tasks:
        for item in task.checklist:
            counts.update((item.dimension, item.importance))
    return _percentages(counts)


def known_mix() -> dict[str, dict[str, float]]:
    """The mix of the benchmark, as far as it is known without a download."""
    levels = {level: tasks for level, (tasks, _) in BENCHMARK_SIZE.items()}
    return _percentages(levels | RELEASED_ITEMS)


def _size(tasks: Sequence[Task]) -> tuple[int, int]:
    return len(tasks), sum(len(task.checklist) for task in tasks)


def _percentages(counts: Mapping[str, int]) -> dict[str, dict[str, float]]:
    def within(kinds: Sequence[str]) -> dict[str, float]:
        total = sum(counts[kind] for kind in kinds) or 1
        return {str(kind): 100 * counts[kind] / total for kind in kinds}

    return {
        "levels": within([*Level]),
        "dimensions": within([*Dimension]),
        "importances": within([*Importance]),
    }
