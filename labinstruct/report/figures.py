"""Draw curves and strips of frames for a paper, and write each as PDF and PNG."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.figure import Figure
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


@contextmanager
def _paper_style() -> Iterator[None]:
    """Publishers refuse the Type 3 fonts that matplotlib embeds by default."""
    with matplotlib.rc_context({"font.size": 8, "pdf.fonttype": 42, "text.parse_math": False}):
        yield


def write_curves(
    stem: Path, charts: Sequence[Chart], labels: Mapping[str, str], mark: str
) -> list[Path]:
    """The charts share their y axis and legend. `labels` has each row's text in the legend."""
    with _paper_style():
        figure = Figure(figsize=(WIDTH, 2.4), layout="constrained")
        panels = figure.subplots(1, len(charts), sharey=True, squeeze=False)[0]
        drawn: dict[str, Artist] = {}
        for chart, axes in zip(charts, panels, strict=True):
            drawn = chart.draw(axes) | drawn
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
    with _paper_style():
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
