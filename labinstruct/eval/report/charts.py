"""Line charts for the report, in a light and a dark theme."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

INK = "#1d2733"
GRID = "#dde2e8"
COLOURS = (INK, "#0072b2", "#d55e00", "#00835f", "#a8508a", "#8a6d00")
DARK_COLOURS = ("#e3e8ee", "#56b4e9", "#f5925a", "#3fc9a0", "#dc9cc4", "#e0c84a")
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

    @property
    def has_bands(self) -> bool:
        return any(self.bands.values())

    def data_url(self, dark: bool = False) -> str:
        svg = self._svg
        if dark:  # replacing the colours is much faster than drawing again
            svg = re.sub("|".join(IN_THE_DARK), lambda colour: IN_THE_DARK[colour[0]], svg)
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"

    @cached_property
    def _svg(self) -> str:
        from matplotlib.figure import Figure  # slow to import, and `score` draws nothing
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(4.6, 2.9), layout="constrained")
        axes = figure.subplots()
        for index, (label, points) in enumerate(self.lines.items()):
            if points:
                marker = "o" if len(points) <= 20 else ""
                x, y = zip(*points, strict=True)
                colour = COLOURS[index % len(COLOURS)]
                axes.plot(x, y, label=label, color=colour, marker=marker, ms=4, clip_on=False)
                if band := self.bands.get(label):
                    x, low, high = zip(*band, strict=True)
                    axes.fill_between(x, low, high, color=colour, alpha=0.14, linewidth=0)
        if self.marked_x is not None:
            axes.axvline(self.marked_x, color=INK, linestyle=":", linewidth=1)
        axes.set_ylim(self.y_range)
        axes.set_xlabel(self.x_label, color=INK)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.tick_params(colors=INK)
        axes.spines[:].set_color(INK)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color=GRID)
        if len(self.lines) > 1:
            axes.legend(frameon=False, labelcolor=INK)
        file = io.StringIO()
        figure.savefig(file, format="svg", transparent=True, metadata={"Date": None})
        return file.getvalue()
