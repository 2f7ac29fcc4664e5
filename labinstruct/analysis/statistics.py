"""Ranks, measures of agreement, and prediction-powered inference."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import NormalDist, correlation

import numpy as np

from labinstruct.eval.intervals import Interval, student_t

MIN_RATED = 10


def wilson(share: float, count: int) -> Interval:
    """Return the 95 % Wilson interval of a share. It has width even at 0 and 1.

    SciPy's needs a whole number of successes, and a share over clusters has none.
    """
    shift = NormalDist().inv_cdf(0.975) ** 2 / count
    middle, half_width = share + shift / 2, (shift * share * (1 - share) + shift**2 / 4) ** 0.5
    return max(0, (middle - half_width) / (1 + shift)), min(1, (middle + half_width) / (1 + shift))


def ranks(scores: Sequence[float]) -> list[float]:
    """The highest score has rank 1. Equal scores share the mean of their ranks."""
    from scipy.stats import rankdata

    # Rounded, because equal scores may have been summed in different orders.
    return list(rankdata(-np.round(scores, 9)).tolist())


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
    t = float(student_t(rated - 2))

    def bound(extreme: float, sign: int) -> float:
        # Most scores are 0, so a sample can miss the few high scores that decide the mean. Each
        # bound is therefore computed as if half a video more had the extreme score on that side.
        padded, weights = np.append(corrected, extreme), np.append(np.ones(rated), 0.5)
        mean = np.average(padded, weights=weights)
        padded_variance = np.sum(weights * (padded - mean) ** 2) / (weights.sum() - 2)
        error = math.sqrt(padded_variance * unrated / rated)
        return _within_scale(estimate + unrated * (mean - estimate) + sign * t * error)

    return _within_scale(estimate), (bound(0, -1), bound(100, +1))


def _within_scale(value: float) -> float:
    return float(np.clip(value, 0, 100))
