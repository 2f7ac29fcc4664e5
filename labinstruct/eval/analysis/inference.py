"""Prediction-powered inference for a mean from 0 to 100."""

import math
from collections.abc import Sequence

import numpy as np

from labinstruct.eval.analysis.statistics import Z95, Interval

MIN_RATED = 10


def prediction_powered(
    human: Sequence[float], judge: Sequence[float], judge_on_all: Sequence[float]
) -> tuple[float, Interval] | None:
    """The human mean of all videos and its 95 % interval, from a sample that both have scored.

    The sample's mean is corrected by how far the judge finds the sample unlike the whole, and
    only as far as the judge predicts people: a useless judge costs almost nothing.
    """
    if (rated := len(human)) < MIN_RATED:
        return None
    spread, covariance = np.cov(judge, human)[0]
    trust = np.clip(covariance / spread, 0, 1) if spread > 1e-9 else 0
    corrected = np.asarray(human) - trust * (np.asarray(judge) - np.mean(judge_on_all))
    estimate, unrated = corrected.mean(), 1 - rated / len(judge_on_all)
    student_t = Z95 + (Z95**3 + Z95) / (4 * (rated - 2))

    def bound(extreme: float, sign: int) -> float:
        # Most scores are 0, so a sample may lack the few that carry the mean. Each bound is
        # taken as if one more video had the extreme score on its side.
        padded = np.append(corrected, extreme)
        error = padded.std(ddof=2) * math.sqrt(unrated / rated)
        return _within_scale(
            estimate + unrated * (padded.mean() - estimate) + sign * student_t * error
        )

    return _within_scale(estimate), (bound(0, -1), bound(100, +1))


def _within_scale(value: float) -> float:
    return float(np.clip(value, 0, 100))
