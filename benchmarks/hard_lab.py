"""Each method's test score in the hard simulated lab, against its FLOPs and its judge calls.

python benchmarks/hard_lab.py OUT docs/hard-lab.png [SEED ...]

It prints the table in docs/measurements.md and draws the plot. Finished runs in OUT are kept.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from hard_lab_runs import Changes, Lab, Point
from matplotlib.figure import Figure

# Values were tuned on seed 100. Each method is a change to hard.toml.
SEEDS = (3, 4, 5, 6)
POINTS = 4
COLOURS = ("#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#009e73", "#cc79a7", "#777777", "#000000")
SHIPPED, BASELINE = "DiffusionNFT, first step", "DiffusionNFT, guided"
TWO_STEPS = {"rollout.window_size": 2, "rollout.window_draws": 2}
METHODS: dict[str, Changes] = {
    SHIPPED: {},
    "DiffusionNFT, four steps": {"rollout.window_size": 4},
    "DiffusionART, first step": {"train.objective": "art", "art.kl": 0},
    "DiffusionART, four steps": {"train.objective": "art", "art.kl": 0.1, "rollout.window_size": 4},
    BASELINE: TWO_STEPS
    | {"rollout.steps": 8, "rollout.guidance": 2, "nft.kl": 1e-4}
    | {"reward.overall": 1, "reward.dense": 0.1, "reward.terms": []},
    "GRPO": {"train.objective": "grpo", "train.updates_per_step": 4}
    | TWO_STEPS
    | {"rollout.noise_level": 1, "grpo.kl": 0.1, "grpo.clip": 1e-3},
    "Supervised, on 64 clips": {
        "train.objective": "sft",
        "train.steps_per_round": 32,
        "train.updates_per_step": 2,
    },
    "Shuffled rewards": {"reward.shuffle": True},
}

Results = dict[str, list[list[Point]]]
"""By method, seed and point."""


def measure(folder: Path, seed: int) -> dict[str, list[Point]]:
    lab, file = Lab(folder, seed), folder / "curves.json"
    stored = json.loads(file.read_text()) if file.exists() else {}
    for name, changes in METHODS.items():
        if name not in stored:
            stored[name] = [asdict(point) for point in lab.curve(changes, POINTS)]
            file.write_text(json.dumps(stored))
    return {name: [Point(**point) for point in stored[name]] for name in METHODS}


def share_to_reach(target: Point, run: list[Point]) -> tuple[float, float] | None:
    """Return the FLOPs and judge calls of the first point that scores as much, as shares."""
    for point in run:
        if point.pooled >= target.pooled:
            return point.flops / target.flops, point.judge_calls / target.judge_calls
    return None


def table(results: Results) -> str:
    def row(name: str, points: list[Point]) -> str:
        scores = (f"{point.pooled:.0f}" for point in points)
        pooled, level_2, flops = np.mean([(p.pooled, p.level_2, p.flops) for p in points], axis=0)
        cells = [name, *scores, f"{pooled:.0f}", f"{level_2:.0f}", f"{flops / 1e9:,.0f}"]
        return f"| {' | '.join(cells)} | {points[0].judge_calls:,} |"

    rows = [row("The base model", [run[0] for run in results[BASELINE]])]
    rows += [row(name, [run[-1] for run in runs]) for name, runs in results.items()]
    return "\n".join(rows)


def draw(results: Results, picture: Path) -> None:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    by_flops, by_calls = figure.subplots(1, 2, sharey=True)
    for (name, runs), colour, marker in zip(results.items(), COLOURS, "osD^vPX*", strict=False):
        values = np.array([[(p.flops / 1e9, p.judge_calls, p.pooled) for p in r] for r in runs])
        flops, calls, scores = values.transpose(2, 0, 1)  # each is [seeds, rounds]
        # A logarithmic axis has no place for round 0, and supervised training calls no judge.
        for axes, costs, shown in (
            (by_flops, flops, slice(1, None)),
            (by_calls, calls, slice(None)),
        ):
            if costs.any():
                x, y = costs.mean(axis=0)[shown], scores[:, shown]
                axes.plot(x, y.mean(axis=0), color=colour, marker=marker, label=name)
                axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=colour, alpha=0.1, lw=0)
    by_flops.set(xscale="log", xlabel="GFLOP of the transformer, in rollouts and updates")
    by_flops.set(ylim=(0, 100), ylabel="Pooled Overall on test, by the exact judge")
    by_flops.set_xticks([10, 20, 50, 100, 200, 500])
    by_flops.minorticks_off()
    by_flops.xaxis.set_major_formatter("{x:g}")
    by_calls.set(xlabel="Judge calls for rewards")
    for axes in (by_flops, by_calls):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*by_flops.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.supxlabel(
        "Hard simulated lab. This is not a LabInstruct result. A line is the mean of the seeds, "
        "and a band is their range.",
        fontsize=9,
        color="#555555",
    )
    figure.savefig(picture, dpi=120)


def main(out: Path, picture: Path, seeds: Sequence[int]) -> None:
    by_seed = [measure(out / str(seed), seed) for seed in seeds]
    results = {name: [curves[name] for curves in by_seed] for name in METHODS}
    print(table(results))
    for seed, baseline, shipped in zip(seeds, results[BASELINE], results[SHIPPED], strict=True):
        shares = share_to_reach(baseline[-1], shipped)
        print(f"Seed {seed}, shares of FLOPs and calls to reach the baseline's end: {shares}")
    draw(results, picture)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [int(seed) for seed in sys.argv[3:]] or SEEDS)
