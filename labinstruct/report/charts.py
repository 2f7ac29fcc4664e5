"""A line chart. templates/charts.js draws it on a page, and figures.py for a paper."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    lines: Mapping[str, Sequence[tuple[float, ...]]]
    """The points (x, y) of each line, by the line's label."""
    y_range: tuple[float, float] | None = None
    bands: Mapping[str, Sequence[tuple[float, ...]]] = field(default_factory=dict)
    """A shaded band around the line with the same label, as points (x, low, high)."""
    marks: Mapping[str, float] = field(default_factory=dict)
    """The x of a dotted vertical line, by the name that stands beside it."""
    levels: Mapping[str, float] = field(default_factory=dict)
    """The height of a dashed horizontal line, for a label of `lines` that has no points."""
