"""Draw curves and strips of frames for a paper, and write each as PDF and PNG."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import Bbox

from labinstruct.data.task import Task
from labinstruct.files import staged
from labinstruct.progress import printable
from labinstruct.report.charts import Chart
from labinstruct.report.strips import FRAMES, Strip

FORMATS = ("pdf", "png")
DPI = 300
# Lengths are in inches. The width is that of the text in most two-column papers.
WIDTH = 6.75
NAME_WIDTH = 1.05
GAP = 0.03
LINE_HEIGHT = 0.135
FRAME_STEP = (WIDTH - NAME_WIDTH + GAP) / FRAMES
INK, GRID = "#1d2733", "#dde2e8"
COLOURS = (INK, "#0072b2", "#d55e00", "#00835f", "#a8508a", "#8a6d00")
# These tell lines apart in grey print, and where the colours repeat.
MARKERS = "os^Dv<P"
DASHES = ("--", ":", "-.")
# Publishers refuse the Type 3 fonts that matplotlib embeds by default.
STYLE: Any = {"font.size": 8, "pdf.fonttype": 42, "text.parse_math": False}


def write_curves(
    stem: Path, charts: Sequence[Chart], labels: Mapping[str, str], mark: str
) -> list[Path]:
    """The charts share their y axis and legend. `labels` has each row's text in the legend."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(WIDTH, 2.4), layout="constrained")
        panels = figure.subplots(1, len(charts), sharey=True, squeeze=False)[0]
        drawn: dict[str, Artist] = {}
        for chart, axes in zip(charts, panels, strict=True):
            drawn = _draw_chart(chart, axes) | drawn
        title = f"{charts[0].title} ({mark})" if mark else charts[0].title
        panels[0].set_ylabel(textwrap.fill(title, 32))
        names = [name for name in labels if name in drawn]
        figure.legend(
            [drawn[name] for name in names],
            [textwrap.fill(printable(labels[name]), 90) for name in names],
            loc="outside upper center",
            ncols=max(1, min(len(names), 100 // max(len(labels[name]) + 7 for name in names))),
            frameon=False,
        )
        return _save(figure, stem)


def write_strips(
    stem: Path, blocks: Sequence[tuple[Task, Sequence[Strip]]], labels: Mapping[str, str], mark: str
) -> list[Path]:
    """Lay the strips out downwards from y = 0, each task's below its instruction."""
    with matplotlib.rc_context(STYLE):
        figure, top = Figure(figsize=(1, 1)), 0.0  # so that its coordinates are inches
        for task, strips in blocks:
            lines = textwrap.wrap(printable(f"{task.id}: {task.instruction}"), 112, max_lines=4)
            figure.text(0, top, "\n".join(lines), va="top")
            top -= len(lines) * LINE_HEIGHT + GAP
            times = None
            for strip in strips:
                if strip.times != times:  # models may make videos of different lengths
                    times = strip.times
                    top -= _draw_times(figure, times, top)
                top -= _draw_strip(figure, strip, labels[strip.name], top) + GAP
            top -= LINE_HEIGHT / 2
        if mark:
            figure.text(WIDTH - GAP, top, mark.capitalize(), ha="right", va="top", style="italic")
            top -= LINE_HEIGHT
        return _save(figure, stem, Bbox([[0, top], [WIDTH, GAP]]))


def _draw_chart(chart: Chart, axes: Axes) -> dict[str, Artist]:
    """Return each line that was drawn, by its label."""
    drawn: dict[str, Artist] = {}
    dashes, along_x = cycle(DASHES), axes.get_xaxis_transform()
    for (label, points), colour, marker in zip(chart.lines.items(), cycle(COLOURS), cycle(MARKERS)):
        if points:
            x, y = zip(*points, strict=True)
            marker = marker if len(points) <= 20 else ""
            [drawn[label]] = axes.plot(x, y, color=colour, marker=marker, ms=4, clip_on=False)
            if band := chart.bands.get(label):
                x, low, high = zip(*band, strict=True)
                axes.fill_between(x, low, high, color=colour, alpha=0.14, linewidth=0)
        elif label in chart.levels:
            drawn[label] = axes.axhline(chart.levels[label], color=colour, ls=next(dashes))
    for name, at in chart.marks.items():
        axes.axvline(at, color=INK, linestyle=":", linewidth=1)
        axes.text(at, 0.02, printable(name), transform=along_x, ha="right", rotation=90)
    axes.set_xlabel(chart.x_label)
    xs = [point[0] for points in chart.lines.values() for point in points]
    are_whole = all(x == int(x) for x in xs)
    axes.locator_params("x", nbins=5, steps=[1, 2, 5, 10], integer=are_whole, min_n_ticks=1)
    if max(xs, default=0) >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color=GRID)
    axes.set_axisbelow(True)
    return drawn


def _draw_times(figure: Figure, times: Sequence[float], top: float) -> float:
    """Return the height of the line."""
    for column, seconds in enumerate(times):
        centre = NAME_WIDTH + (column + 0.5) * FRAME_STEP
        figure.text(centre, top, f"{round(seconds, 2):g} s", ha="center", va="top", size=7)
    return LINE_HEIGHT - GAP / 2


def _draw_strip(figure: Figure, strip: Strip, label: str, top: float) -> float:
    """Return its height."""
    width = FRAME_STEP - GAP
    height = width * strip.frames[0].height / strip.frames[0].width
    score = "unjudged" if strip.overall is None else f"Overall {strip.overall:.1f}"
    name = textwrap.fill(printable(label), 16)
    figure.text(NAME_WIDTH - 2 * GAP, top - height / 2, f"{name}\n{score}", ha="right", va="center")
    for column, frame in enumerate(strip.frames):
        axes = figure.add_axes((NAME_WIDTH + column * FRAME_STEP, top - height, width, height))
        axes.imshow(frame)
        axes.set_axis_off()
    return height


def _save(figure: Figure, stem: Path, area: Bbox | None = None) -> list[Path]:
    files = [stem.with_name(f"{stem.name}.{kind}") for kind in FORMATS]
    for kind, file in zip(FORMATS, files, strict=True):
        with staged(file) as stage:
            # Without a date, the same results give the same file.
            undated = {"CreationDate": None}
            figure.savefig(stage, format=kind, dpi=DPI, bbox_inches=area, metadata=undated)
    return files
