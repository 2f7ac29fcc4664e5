"""A result, ready for any format: terminal, JSON, CSV, Markdown, LaTeX or a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from labinstruct.eval.analysis.statistics import Interval


@dataclass(frozen=True)
class Number:
    value: float | None
    interval: Interval | None = None
    style: str = ".1f"

    @property
    def text(self) -> str:
        return "n/a" if self.value is None else self._written(self.value)

    @property
    def interval_text(self) -> str:
        return f"[{', '.join(map(self._written, self.interval))}]" if self.interval else ""

    def __str__(self) -> str:
        return f"{self.text} {self.interval_text}".strip()

    def _written(self, value: float) -> str:
        return format(round(value, 9) + 0.0, self.style)  # rounding dust is no "-0.0"


Cell: TypeAlias = str | Number
Record: TypeAlias = dict[str, str | float | None]


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    """Each begins with its name."""
    dense: bool = False
    """Too wide for a terminal or a printed page to give any column but Overall its interval."""
    prose: bool = False
    """Holds words, which are set flush left."""
    wraps: bool = False
    """May be folded to fit a terminal, which a figure or an address must never be."""


@dataclass(frozen=True)
class Document:
    json: Any
    records: Sequence[Record]
    """The rows of the CSV form, unrounded."""
    tables: Sequence[Table]
    notes: Sequence[str]
    """What a reader must know before quoting a figure."""
    subset: bool = False
    contaminated: bool = False

    def title_of(self, table: Table) -> str:
        marks = ["contaminated"] * self.contaminated + ["subset or other data"] * self.subset
        return f"{table.title} ({'; '.join(marks)})" if marks else table.title
