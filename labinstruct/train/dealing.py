"""Divide work among processes."""

from collections import Counter
from collections.abc import Sequence


def deal(costs: Sequence[float], processes: int, phases: int = 1) -> list[int]:
    """Each item's process. The costliest go first, each to whoever has the least so far.

    Item n is needed again in phase n % `phases`, and all wait for each phase to end. So of those
    with equally little, it goes to the one with the least in its phase.
    """
    owners = [0] * len(costs)
    totals, by_phase = [0.0] * processes, Counter[tuple[int, int]]()
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        phase = item % phases
        *_, owner = min((total, by_phase[n, phase], n) for n, total in enumerate(totals))
        owners[item] = owner
        totals[owner] += costs[item]
        by_phase[owner, phase] += 1
    return owners
