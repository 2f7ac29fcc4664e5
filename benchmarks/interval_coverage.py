"""How often the 95 % intervals of scores and of differences hold the true mean of made-up tasks.

python benchmarks/interval_coverage.py
"""

from functools import cache

import numpy as np
from scipy.special import expit

from labinstruct.eval.intervals import mean_intervals, score_intervals

TEST_SETS, TRIALS_PER_SET = 50, 200
TASKS_PER_SOURCE = 204 / 81
# On the scale of logits. They give a mean Overall of 7, 28 and 47.
SKILLS = {"very weak": -3.0, "weak": -0.9, "strong": 0.4}
GAIN = 0.7
SOURCES = (5, 8, 15, 30, 81)
SEED_SPREADS = (0.0, 0.1, 0.2, 0.5)

random = np.random.default_rng(0)


def overall(logits: np.ndarray) -> np.ndarray:
    """Two critical items pass or fail. As in the benchmark, one miss halves, and two give 0."""
    passed = (random.random((2, *logits.shape)) < expit(logits)).sum(0)
    return 100 * np.array([0, 0.45, 1])[passed] * random.uniform(0.7, 1, logits.shape)


@cache
def true_mean(skill: float, seed_spread: float) -> float:
    return overall(random.normal(skill, np.sqrt(2 + seed_spread**2), 2_000_000)).mean()


def percentile_bootstrap(values: np.ndarray, source: np.ndarray) -> np.ndarray:
    """The usual alternative: resample whole sources."""
    sizes = np.bincount(source)
    drawn = random.multinomial(len(sizes), np.ones(len(sizes)) / len(sizes), 1000)
    means = drawn[:, source] @ values / (drawn @ sizes)[:, None]
    return np.percentile(means, [2.5, 97.5], axis=0).T


def coverage(skill: float, sources: int, seeds: int = 1, seed_spread: float = 0) -> dict:
    """The arrays are [seeds, tasks, trials]. Sources, tasks and seeds each shift the logits."""
    score = true_mean(skill, seed_spread)
    gain = true_mean(skill + GAIN, seed_spread) - score
    covered: dict[str, list[float]] = {}
    for _ in range(TEST_SETS):
        source = np.repeat(np.arange(sources), random.geometric(1 / TASKS_PER_SOURCE, sources))
        ease = random.normal(size=(sources, TRIALS_PER_SET))[source]
        ease += random.normal(size=ease.shape)
        first, second = (
            overall(own + ease + random.normal(0, seed_spread, (seeds, 1, TRIALS_PER_SET)))
            for own in (skill, skill + GAIN)
        )
        names, means = list(map(str, source)), first.mean(0)
        gains = second.mean(0) - means
        found = {
            "score": (score_intervals(means, names, [first]), score),
            "difference": (mean_intervals(gains, names, [first, second]), gain),
        }
        if seeds == 1:
            found["bootstrap"] = (percentile_bootstrap(means, source), score)
        else:
            found["paired seeds"] = (mean_intervals(gains, names, [second - first]), gain)
            found["difference over tasks alone"] = (mean_intervals(gains, names), gain)
        for name, (intervals, truth) in found.items():
            low, high = np.transpose(intervals)
            covered.setdefault(name, []).append(np.mean((low <= truth) & (truth <= high)))
    return {name: 100 * np.mean(shares) for name, shares in covered.items()}


def show(case: str, covered: dict) -> None:
    print(f"{case}: {', '.join(f'{name} {share:.1f} %' for name, share in covered.items())}")


if __name__ == "__main__":
    for name, skill in SKILLS.items():
        for sources in SOURCES:
            show(f"{name} ({true_mean(skill, 0):.0f}), {sources} sources", coverage(skill, sources))
    skill = SKILLS["weak"]
    for seeds, sources in ((2, 81), (3, 8), (3, 81), (5, 81)):
        for spread in SEED_SPREADS:
            points = (true_mean(skill + spread, 0) - true_mean(skill - spread, 0)) / 2
            case = f"{seeds} seeds that spread by {points:.1f} points, {sources} sources"
            show(case, coverage(skill, sources, seeds, spread))
