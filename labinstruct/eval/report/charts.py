"""Line charts for the report."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

COLOURS = ("#1d2733", "#0072b2", "#d55e00")


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    lines: Mapping[str, Sequence[tuple[float, ...]]]
    """The points (x, y) of each line, by the line's label."""
    y_range: tuple[float, float] | None = None
    bands: Mapping[str, Sequence[tuple[float, ...]]] = field(default_factory=dict)
    """A shaded band around the line with the same label, as points (x, low, high)."""

    @property
    def has_bands(self) -> bool:
        return any(self.bands.values())

    def svg(self) -> bytes:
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
        axes.set(xlabel=self.x_label, ylim=self.y_range)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        if len(self.lines) > 1:
            axes.legend(frameon=False)
        file = io.BytesIO()
        figure.savefig(file, format="svg", metadata={"Date": None})
        return file.getvalue()
