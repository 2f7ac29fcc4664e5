"""Each method's test score in the hard simulated lab, against its FLOPs and its verdicts.

python benchmarks/hard_lab.py OUT docs/hard-lab.png [SEED ...]

It prints the table in docs/measurements.md and draws the plot. Finished runs in OUT are kept.
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from hard_lab_runs import ONE_SHOT, STEPWISE, Changes, Lab, Point
from matplotlib.figure import Figure

# Values were tuned on the seeds 100 and 101. Each method is a change to hard.toml.
SEEDS = (21, 22, 23, 24, 25)
BOTH = (ONE_SHOT, STEPWISE)
WHOLE: Changes = {"rollout.stepwise": False}
EARLIER_RECIPE = WHOLE | {
    **{"rollout.steps": 4, "rollout.shift": None, "rollout.solver": None},
    **{"rollout.tasks_per_step": 16, "train.updates_per_step": 8},
}
BASELINE, BY_STEPS, WHOLE_VIDEOS = "Baseline", "By steps", "Whole videos"
SMALL, STUDENT, CONTROL = "Small student", "Student", "Student of one-shot videos"
SHUFFLED = "By steps, with shuffled rewards"
COLOURS = ("#000000", "#0072b2", "#56b4e9", "#e69f00", "#d55e00", "#009e73", "#999999")

Curves = dict[str, list[Point]]
METHODS: dict[str, Callable[[Lab, str, Curves], list[Point]]] = {
    BASELINE: lambda lab, name, _: lab.curve(name, EARLIER_RECIPE, {0: BOTH, 8: BOTH, 16: BOTH}),
    BY_STEPS: lambda lab, name, _: lab.curve(
        name, {}, {10: [STEPWISE], 16: [STEPWISE], 20: BOTH, 32: [STEPWISE]}
    ),
    SMALL: lambda lab, name, done: lab.student(
        name, done[BY_STEPS][0], {"train.updates_per_step": 4}, tasks=160, steps=[18]
    ),
    STUDENT: lambda lab, name, done: lab.student(name, done[BY_STEPS][2], {}, None, [92]),
    WHOLE_VIDEOS: lambda lab, name, _: lab.curve(name, WHOLE, {20: BOTH}),
    CONTROL: lambda lab, name, done: lab.student(
        name, done[WHOLE_VIDEOS][0], WHOLE | {"sft.best_share": 0.2}, None, [68]
    ),
    SHUFFLED: lambda lab, name, _: lab.curve(name, {"reward.shuffle": True}, {20: BOTH}),
}


def measure(folder: Path, seed: int) -> Curves:
    lab, file = Lab(folder, seed), folder / "curves.json"
    curves = json.loads(file.read_text()) if file.exists() else {}
    for name, method in METHODS.items():
        if name not in curves:
            curves[name] = method(lab, name, curves)
            file.write_text(json.dumps(curves))
    return curves


def mean_cost(points: Sequence[Point], part: str) -> float:
    return fmean(point["cost"].get(part, 0) for point in points)


def row(name: str, points: Sequence[Point]) -> str:
    """`points` has one for each seed."""
    cells = [name]
    for way in BOTH:
        if way not in points[0]:
            cells += ["", ""]
            continue
        pooled, level_2 = ([point[way][view] for point in points] for view in ("pooled", "L2"))
        each = ", ".join(f"{score:.0f}" for score in pooled)
        cells += [f"**{fmean(pooled):.1f}** ({each})", f"{fmean(level_2):.0f}"]
    flops = (mean_cost(points, part) / 1e9 for part in ("transformer", "encoders and decoder"))
    cells += [" + ".join(f"{each:.1f}" for each in flops), f"{mean_cost(points, 'verdicts'):,.0f}"]
    return f"| {' | '.join(cells)} |"


def draw(by_seed: Sequence[Curves], picture: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    grid, handles = figure.subplots(2, 2, sharex="col", sharey=True), {}
    for (by_flops, by_verdicts), way in zip(grid, BOTH, strict=True):
        by_flops.set(ylim=(0, 102), ylabel=f"Pooled Overall on test, {way}")
        for axes, part, unit in ((by_flops, "transformer", 1e9), (by_verdicts, "verdicts", 1)):
            axes.spines[["top", "right"]].set_visible(False)
            for name, colour, marker in zip(METHODS, COLOURS, "osD^vPX", strict=True):
                points = zip(*(curves[name] for curves in by_seed), strict=True)
                if not (shown := [each for each in points if way in each[0]]):
                    continue
                costs = [mean_cost(each, part) / unit for each in shown]
                scores = np.array([[point[way]["pooled"] for point in each] for each in shown])
                means = scores.mean(axis=1)
                ranges = means - scores.min(axis=1), scores.max(axis=1) - means
                style = {"color": colour, "marker": marker, "elinewidth": 0.7, "capsize": 2}
                handles[name] = axes.errorbar(costs, means, ranges, **style)
    grid[1, 0].set(xlabel="GFLOP of the transformer in training")
    grid[1, 1].set(xlabel="Verdicts in training")
    figure.legend([handles[n] for n in METHODS], METHODS, loc="outside upper center", ncols=4)
    figure.supxlabel(
        "Hard simulated lab, which favours chaining. This is not a LabInstruct result. A mark is "
        "the mean of the seeds, and a bar is their range.",
        fontsize=9,
        color="#555555",
    )
    figure.savefig(picture, dpi=110)


def main(out: Path, picture: Path, seeds: Sequence[int]) -> None:
    by_seed = [measure(out / str(seed), seed) for seed in seeds]
    for name in METHODS:
        for points in zip(*(curves[name] for curves in by_seed), strict=True):
            print(row(name, points))
    for way in BOTH:
        cost = by_seed[0][BASELINE][-1][way]
        flops = f"{cost['transformer'] / 1e9:.0f} + {cost['encoders and decoder'] / 1e9:.0f}"
        print(f"An evaluation of test, {way}, takes {flops} GFLOP.")
    draw(by_seed, picture)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [int(seed) for seed in sys.argv[3:]] or SEEDS)
