"""The 95 % confidence interval of a mean over tasks, and over the seeds of a method.

`values` is [tasks, metrics], and `clusters` names each task's source video: the tasks of one source
are not independent. If `values` is a mean over seeds, or a difference of two such means, `seeds`
has an array [seeds, tasks, metrics] for each of those means.

With fewer than MIN_CLUSTERS clusters there is no interval. benchmarks/interval_coverage.py
measures how often the intervals hold the true mean.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_CLUSTERS = 5
ROUNDING = 1e-12

Array: TypeAlias = NDArray[np.float64]
Interval: TypeAlias = tuple[float, float]


def student_t(degrees: ArrayLike) -> NDArray[np.float64]:
    """Return the critical value of a 95 % interval with these degrees of freedom."""
    from scipy.special import stdtrit  # slow to import, and many commands compute no interval

    return np.asarray(stdtrit(degrees, 0.975))


def mean_intervals(
    values: ArrayLike, clusters: Sequence[str], seeds: Sequence[ArrayLike] = ()
) -> list[Interval] | None:
    """Return a t interval for each metric. It suits differences, and values without bounds."""
    if len(set(clusters)) < MIN_CLUSTERS:
        return None
    mean, margin = np.mean(np.asarray(values), axis=0), _Clusters(clusters).margin(values, seeds)
    if len(seeds) == 1 and len(means := np.asarray(seeds[0]).mean(1)) > 1:
        # Paired seeds have too few degrees of freedom to estimate the luck that `margin` takes off.
        error = means.std(0, ddof=1) / np.sqrt(len(means))
        margin = np.maximum(margin, student_t(len(means) - 1) * error)
    return list(zip((mean - margin).tolist(), (mean + margin).tolist(), strict=True))


def score_intervals(
    values: ArrayLike, clusters: Sequence[str], seeds: Sequence[ArrayLike] = ()
) -> list[Interval] | None:
    """Return a Wilson interval for each metric, whose values lie from 0 to 100.

    A sample that missed the few high scores has both a low mean and a low variance, so a t interval
    would end too low. Wilson's lets the variance grow towards 50, as that of a share does.
    """
    if len(set(clusters)) < MIN_CLUSTERS:
        return None
    sources, share = _Clusters(clusters), np.mean(np.asarray(values), axis=0) / 100
    spread, margin = np.maximum(share * (1 - share), 0), sources.margin(values, seeds) / 100
    # This is t² over the effective sample size. If all scores are 0, or all are 100, they say
    # nothing about the variance, and each source counts as one trial.
    shift = np.full_like(share, sources.t**2 * np.sum(sources.weights**2))
    np.divide(margin**2, spread, out=shift, where=spread > ROUNDING)
    middle, half_width = share + shift / 2, np.sqrt(shift * spread + shift**2 / 4)
    bounds = 100 * np.stack([middle - half_width, middle + half_width], 1) / (1 + shift[:, None])
    return [(low, high) for low, high in bounds.round(9).clip(0, 100).tolist()]


class _Clusters:
    """The cluster-robust variance CR2 of a mean, with Bell and McCaffrey's degrees of freedom."""

    def __init__(self, names: Sequence[str]) -> None:
        _, self._cluster_of_task, sizes = np.unique(names, return_inverse=True, return_counts=True)
        self.weights = sizes / len(names)
        # Equal clusters have one degree fewer than their number, and unequal ones fewer still.
        scaled = self.weights**2 / (1 - self.weights)
        degrees = 1 / (np.sum(self.weights**2) + scaled.sum() ** 2 - np.sum(scaled**2))
        self.t = student_t(degrees)

    def margin(self, values: ArrayLike, seeds: Sequence[ArrayLike]) -> Array:
        """Half the width of the t interval. The margins of tasks and of seeds add as squares."""
        squared = self.t**2 * self._variance(np.asarray(values, float))
        if several := [side for side in map(np.asarray, seeds) if len(side) > 1]:
            squared += self._squared_margin_of_seeds(several)
        return np.sqrt(squared)

    def _variance(self, values: Array) -> Array:
        residuals = np.zeros((len(self.weights), values.shape[1]))
        np.add.at(residuals, self._cluster_of_task, (values - values.mean(0)) / len(values))
        return np.asarray(np.sum(residuals**2 / (1 - self.weights[:, None]), axis=0))

    def _squared_margin_of_seeds(self, sides: Sequence[Array]) -> Array:
        degrees = np.array([[len(side) - 1] for side in sides])
        variances = np.array([side.mean(1).var(0, ddof=1) / len(side) for side in sides])
        # Seeds also differ by the luck of single videos, which the tasks' margin already holds.
        luck = sum(
            self._variance(residuals) / (len(side) * (len(side) - 1))
            for side in sides
            for residuals in side - side.mean(0)
        )
        excess, positive = np.maximum(variances.sum(0) - luck, 0), variances + ROUNDING
        satterthwaite = positive.sum(0) ** 2 / np.sum(positive**2 / degrees, axis=0)
        return np.asarray(student_t(satterthwaite) ** 2 * excess)
