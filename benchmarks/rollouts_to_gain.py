"""Rollouts until the simulated test set's Overall has gained 20 points, by way of training.

python benchmarks/rollouts_to_gain.py DEMO
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from demo_runs import Changes, train_on

GAIN = 20
MAX_STEPS = 48
ALL_STEPS = {"rollout.window_size": 8}
ONE_STEP = {"rollout.window_start": 1, "rollout.window_size": 1}
CPS = {"rollout.noise": "cps", "rollout.noise_level": 0.8}
# Values were tuned on seeds 10 and 11, which are not reported.
TUNED = {"grpo.kl": 0, "grpo.clip": 1e-2, "train.updates_per_step": 8}
WAYS: dict[str, Changes] = {
    "GRPO, noise on all steps": ALL_STEPS,
    "GRPO, noise on all steps, tuned": ALL_STEPS | TUNED,
    "GRPO, steps 0 and 1": {},
    "GRPO, step 1 alone": ONE_STEP,
    "GRPO, step 1 alone, CPS": ONE_STEP | CPS,
    "GRPO, step 1 alone, revisits": ONE_STEP | {"rollout.revisit": 0.5},
    "DiffusionNFT": {"train.objective": "nft", "train.updates_per_step": 8, "nft.beta": 0.3},
}


def rollouts_to_gain(demo: Path, changes: Changes) -> float | None:
    """It evaluates after every step."""
    with TemporaryDirectory() as out:
        for steps in range(1, MAX_STEPS + 1):
            rounds = {"train.steps_per_round": 1, "train.rounds": steps}
            before, *_, step, after = train_on(demo, Path(out), changes | rounds)
            if after["test/pooled/overall"] >= before["test/pooled/overall"] + GAIN:
                return step["train/rollouts"]
    return None


if __name__ == "__main__":
    for name, changes in WAYS.items():
        rollouts = rollouts_to_gain(Path(sys.argv[1]), changes)
        print(f"{name}: {rollouts or f'not within {MAX_STEPS} steps'}", flush=True)
