"""Confidence intervals, ranks, measures of agreement, and prediction-powered inference."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import NormalDist, correlation
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 5000
RESAMPLES_AT_ONCE = 500
# With fewer clusters, a bootstrap interval is far too narrow.
MIN_CLUSTERS = 5
MIN_RATED = 10
Z95 = NormalDist().inv_cdf(0.975)

Interval: TypeAlias = tuple[float, float]


def bootstrap(values: ArrayLike, clusters: Sequence[str]) -> list[Interval] | None:
    """Return a 95 % percentile interval for the mean of each column of `values` [rows, columns].

    Whole clusters are resampled, because the rows of one cluster are not independent. The intervals
    are deterministic, and do not depend on the order of the rows. With fewer than MIN_CLUSTERS
    clusters, the result is None.
    """
    _, cluster_of_row, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    if (count := len(sizes)) < MIN_CLUSTERS:
        return None
    sums = np.zeros((count, np.shape(values)[1]))
    np.add.at(sums, cluster_of_row, np.asarray(values))
    random = np.random.default_rng(0)
    means = []
    for _ in range(RESAMPLES // RESAMPLES_AT_ONCE):
        times_drawn = random.multinomial(count, np.full(count, 1 / count), RESAMPLES_AT_ONCE)
        means.append(times_drawn @ sums / (times_drawn @ sizes)[:, None])
    low, high = np.percentile(np.concatenate(means), [2.5, 97.5], axis=0).tolist()
    return list(zip(low, high, strict=True))


def wilson(share: float, count: int) -> Interval:
    """Return the 95 % Wilson interval of a share. Unlike a bootstrap, it has width at 0 and 1."""
    shift = Z95**2 / count
    middle, half_width = share + shift / 2, (shift * share * (1 - share) + shift**2 / 4) ** 0.5
    return max(0, (middle - half_width) / (1 + shift)), min(1, (middle + half_width) / (1 + shift))


def ranks(scores: Sequence[float]) -> list[float]:
    """The highest score has rank 1. Equal scores share the mean of their ranks."""
    # Rounded, because equal scores may have been summed in different orders.
    _, place, sizes = np.unique(-np.round(scores, 9), return_inverse=True, return_counts=True)
    return list((sizes.cumsum() - (sizes - 1) / 2)[place].tolist())


def pearson(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return None if either side is constant."""
    varies = all(len({round(value, 9) for value in side}) > 1 for side in (first, second))
    return correlation(first, second) if varies else None


def spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    return pearson(ranks(first), ranks(second))


def cohens_kappa(pairs: Sequence[tuple[Hashable, Hashable]]) -> float | None:
    """Measure agreement beyond chance. Return None if every answer of both sides is the same."""
    first, second = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    by_chance = sum(first[answer] * second[answer] for answer in first)
    observed, possible = len(pairs) * sum(a == b for a, b in pairs), len(pairs) ** 2
    return (observed - by_chance) / (possible - by_chance) if possible > by_chance else None


def prediction_powered(
    human: Sequence[float], judge: Sequence[float], judge_on_all: Sequence[float]
) -> tuple[float, Interval] | None:
    """Estimate the mean human score of all videos, with a 95 % interval, from 0 to 100.

    `human` and `judge` score the same random sample, and `judge_on_all` scores every video. The
    human mean of the sample is corrected by the difference between the judge's means on the sample
    and on all videos. The correction is weighted by how well the judge predicts people, so a
    useless judge hardly widens the interval.
    """
    if (rated := len(human)) < MIN_RATED:
        return None
    variance, covariance = np.cov(judge, human)[0]
    weight = np.clip(covariance / variance, 0, 1) if variance > 1e-9 else 0
    corrected = np.asarray(human) - weight * (np.asarray(judge) - np.mean(judge_on_all))
    estimate, unrated = corrected.mean(), 1 - rated / len(judge_on_all)
    student_t = Z95 + (Z95**3 + Z95) / (4 * (rated - 2))

    def bound(extreme: float, sign: int) -> float:
        # Most scores are 0, so a sample can miss the few high scores that decide the mean. Each
        # bound is therefore computed as if one more video had the extreme score on that side.
        padded = np.append(corrected, extreme)
        error = padded.std(ddof=2) * math.sqrt(unrated / rated)
        return _within_scale(
            estimate + unrated * (padded.mean() - estimate) + sign * student_t * error
        )

    return _within_scale(estimate), (bound(0, -1), bound(100, +1))


def _within_scale(value: float) -> float:
    return float(np.clip(value, 0, 100))
