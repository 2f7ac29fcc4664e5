"""Line charts for the report, in a light and a dark theme."""

import base64
import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING

from labinstruct.progress import printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

INK = "#1d2733"
GRID = "#dde2e8"
COLOURS = (INK, "#0072b2", "#d55e00", "#00835f", "#a8508a", "#8a6d00")
DARK_COLOURS = ("#e3e8ee", "#56b4e9", "#f5925a", "#3fc9a0", "#dc9cc4", "#e0c84a")
# These tell lines apart in grey print, and where the colours repeat.
MARKERS = "os^Dv<P"
DASHES = ("--", ":", "-.")
IN_THE_DARK = dict(zip(COLOURS, DARK_COLOURS, strict=True)) | {GRID: "#313a45"}


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    lines: Mapping[str, Sequence[tuple[float, ...]]]
    """The points (x, y) of each line, by the line's label."""
    y_range: tuple[float, float] | None = None
    bands: Mapping[str, Sequence[tuple[float, ...]]] = field(default_factory=dict)
    """A shaded band around the line with the same label, as points (x, low, high)."""
    marked_x: float | None = None
    """Where to draw a dotted vertical line."""
    levels: Mapping[str, float] = field(default_factory=dict)
    """The height of a dashed horizontal line, for a label of `lines` that has no points."""

    @property
    def has_bands(self) -> bool:
        return any(self.bands.values())

    def data_url(self, dark: bool = False) -> str:
        svg = self._svg
        if dark:  # replacing the colours is much faster than drawing again
            svg = re.sub("|".join(IN_THE_DARK), lambda colour: IN_THE_DARK[colour[0]], svg)
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"

    def draw(self, axes: "Axes") -> dict[str, "Artist"]:
        """Return each line that was drawn, by its label."""
        from matplotlib.ticker import EngFormatter, MaxNLocator

        drawn: dict[str, Artist] = {}
        dashes = cycle(DASHES)
        for (label, points), colour, marker in zip(
            self.lines.items(), cycle(COLOURS), cycle(MARKERS)
        ):
            if points:
                x, y = zip(*points, strict=True)
                marker = marker if len(points) <= 20 else ""
                [drawn[label]] = axes.plot(x, y, color=colour, marker=marker, ms=4, clip_on=False)
                if band := self.bands.get(label):
                    x, low, high = zip(*band, strict=True)
                    axes.fill_between(x, low, high, color=colour, alpha=0.14, linewidth=0)
            elif label in self.levels:
                drawn[label] = axes.axhline(self.levels[label], color=colour, ls=next(dashes))
        if self.marked_x is not None:
            axes.axvline(self.marked_x, color=INK, linestyle=":", linewidth=1)
        if self.y_range:
            axes.set_ylim(self.y_range)
        axes.set_xlabel(self.x_label, color=INK)
        xs = [point[0] for points in self.lines.values() for point in points]
        are_whole = all(x == int(x) for x in xs)
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10], integer=are_whole, min_n_ticks=1)
        axes.xaxis.set_major_locator(ticks)
        if max(xs, default=0) >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(colors=INK)
        axes.spines[:].set_color(INK)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color=GRID)
        axes.set_axisbelow(True)
        return drawn

    @cached_property
    def _svg(self) -> str:
        from matplotlib.figure import Figure  # slow to import, and `score` draws nothing

        figure = Figure(figsize=(4.6, 2.9), layout="constrained")
        axes = figure.subplots()
        drawn = self.draw(axes)
        if len(self.lines) > 1:
            labels = [textwrap.fill(printable(label), 24) for label in drawn]
            if len(drawn) > 3:  # so many would cover the lines
                legend = figure.legend(drawn.values(), labels, loc="outside upper center", ncols=2)
            else:
                legend = axes.legend(drawn.values(), labels)
            legend.set_frame_on(False)
            for text in legend.get_texts():
                text.set(color=INK, parse_math=False)
        file = io.StringIO()
        figure.savefig(file, format="svg", transparent=True, metadata={"Date": None})
        return file.getvalue()
