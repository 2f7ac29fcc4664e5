"""How often calibrate's 95 % interval holds the human mean of 204 made-up videos.

python benchmarks/calibration_coverage.py
"""

import numpy as np

from labinstruct.analysis.statistics import prediction_powered

VIDEOS, TRIALS = 204, 4000
# People give most videos 0. The judge gives their score, or else one of its own.
# The share that people pass, the share that the judge passes alone, and how often it follows them.
CASES = {
    "a good judge": (0.6, 0.6, 0.85),
    "a flattering judge": (0.05, 0.6, 0.4),
    "a useless judge": (0.6, 0.6, 0),
}


def trial(random: np.random.Generator, case: tuple[float, ...], rated: int) -> list[float]:
    """Whether it covers, its width, and the width from the ratings alone."""
    *passing, following = case
    human, own = (100 * random.beta(3, 2, VIDEOS) * (random.random(VIDEOS) < p) for p in passing)
    judge = np.where(random.random(VIDEOS) < following, human, own)
    _, (low, high) = prediction_powered(human[:rated], judge[:rated], judge)
    _, alone = prediction_powered(human[:rated], np.zeros(rated), np.zeros(VIDEOS))
    return [100 * (low <= human.mean() <= high), high - low, alone[1] - alone[0]]


if __name__ == "__main__":
    random = np.random.default_rng(0)
    for name, case in CASES.items():
        for rated in (10, 30, 100):
            covered, width, alone = np.mean([trial(random, case, rated) for _ in range(TRIALS)], 0)
            print(f"{name}, {rated} rated: {covered:.1f} %, width {width:.1f}, alone {alone:.1f}")
