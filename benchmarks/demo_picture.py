"""Draw the README's picture: one test task before and after training, and the test curve.

python benchmarks/demo_picture.py DEMO docs/demo.png
"""

import json
import sys
from pathlib import Path
from typing import Any

import av
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from labinstruct import Task, load_tasks

FRAMES_SHOWN = 5
BLUE = "#0072b2"


def test_folder(demo: Path, round_: int) -> Path:
    return demo / "eval" / f"round-{round_:04}" / "test"


def test_scores(demo: Path) -> list[dict[str, Any]]:
    files = sorted(demo.glob("eval/round-*/test/scores.json"))
    return [json.loads(file.read_text()) for file in files]


def draw_frames(axes: Axes, video: Path, title: str) -> None:
    with av.open(video) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    times = np.linspace(0, len(frames) - 1, FRAMES_SHOWN).round().astype(int)
    margins = ((0, 0), (0, 4), (0, 0))
    strip = np.hstack([np.pad(frames[time], margins, constant_values=255) for time in times])
    axes.imshow(strip, interpolation="nearest")
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_axis_off()


def draw_curve(axes: Axes, scores: list[dict[str, Any]]) -> None:
    rounds = range(len(scores))
    overalls = [each["pooled"]["overall"] for each in scores]
    low, high = zip(*(each["intervals"]["pooled"]["overall"] for each in scores), strict=True)
    axes.plot(rounds, overalls, color=BLUE, marker="o", clip_on=False)
    axes.fill_between(rounds, low, high, color=BLUE, alpha=0.15, linewidth=0)
    for round_, overall in zip(rounds, overalls, strict=True):
        position = {"xytext": (8, -17), "textcoords": "offset points", "ha": "center"}
        axes.annotate(f"{overall:.1f}", (round_, overall), fontsize=9, **position)
    axes.set(xlabel="Round", xticks=rounds, xlim=(-0.3, rounds[-1] + 0.3), ylim=(0, 100))
    tasks = scores[-1]["coverage"]["judged"]
    axes.set_title(f"Overall on {tasks} simulated test tasks", loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def main(demo: Path, picture: Path) -> None:
    scores = test_scores(demo)
    last = len(scores) - 1

    def overall(task: Task, round_: int) -> float:
        return scores[round_]["tasks"][task.id]["overall"]

    tasks = load_tasks(demo / "data" / "test", level="L2")
    task = max(tasks, key=lambda task: overall(task, last) - overall(task, 0))

    figure = Figure(figsize=(10, 2.9), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(2.3, 1))
    left.suptitle(f"“{task.instruction.capitalize()}.”", fontsize=12)
    rows = zip(left.subplots(2), ("Before", "After"), (0, last), strict=True)
    for axes, when, round_ in rows:
        video = test_folder(demo, round_) / "videos" / task.id / "video.mp4"
        draw_frames(axes, video, f"{when} training: Overall {overall(task, round_):.0f}")
    draw_curve(right.subplots(), scores)
    figure.supxlabel(
        "Simulated lab, drawn from the demo. This is not a LabInstruct result. "
        "The task shown is one of those that gained most.",
        fontsize=9,
        color="#555555",
    )
    figure.savefig(picture, dpi=130)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
