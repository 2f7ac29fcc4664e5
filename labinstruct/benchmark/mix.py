"""How a set of tasks divides into levels, and its items into dimensions and importances."""

from collections import Counter
from collections.abc import Mapping, Sequence

from labinstruct.benchmark.extent import WHOLE
from labinstruct.benchmark.task import Dimension, Importance, Level, Task

# The paper counts tasks and items by level alone. These are of the three tasks on GitHub.
RELEASED_ITEMS = dict(zip([*Dimension, *Importance], (4, 8, 19, 7, 5, 4, 29, 18, 0), strict=True))


def mix(tasks: Sequence[Task]) -> dict[str, dict[str, float]]:
    items = [item for task in tasks for item in task.checklist]
    kinds = [*(t.level for t in tasks), *(k for i in items for k in (i.dimension, i.importance))]
    return _percentages(Counter(kinds))


def known_mix() -> dict[str, dict[str, float]]:
    """The benchmark's, as far as it can be told without downloading it."""
    return _percentages({level: tasks for level, (tasks, _) in WHOLE.items()} | RELEASED_ITEMS)


def _percentages(counts: Mapping[str, int]) -> dict[str, dict[str, float]]:
    def of(kinds: Sequence[str]) -> dict[str, float]:
        total = sum(counts[kind] for kind in kinds) or 1
        return {str(kind): 100 * counts[kind] / total for kind in kinds}

    return {
        "levels": of([*Level]),
        "dimensions": of([*Dimension]),
        "importances": of([*Importance]),
    }
