"""How much better each video did than the others of its group."""

from collections.abc import Sequence
from statistics import fmean, pstdev

EPSILON = 1e-4
LIMIT = 5.0


def advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """Standard scores. A video without a reward (None) leaves the group and gets none."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean, scale = fmean(known), pstdev(known) + EPSILON
    return [None if r is None else max(-LIMIT, min(LIMIT, (r - mean) / scale)) for r in rewards]
