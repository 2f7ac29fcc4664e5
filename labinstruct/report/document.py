"""A result that can be shown in any format: terminal, JSON, CSV, Markdown, LaTeX or HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from labinstruct.eval.intervals import Interval


@dataclass(frozen=True)
class Number:
    """A table cell that holds a value, and possibly its confidence interval."""

    value: float | None
    interval: Interval | None = None
    style: str = ".1f"

    @property
    def text(self) -> str:
        return "n/a" if self.value is None else self._formatted(self.value)

    @property
    def interval_text(self) -> str:
        return f"[{', '.join(map(self._formatted, self.interval))}]" if self.interval else ""

    def __str__(self) -> str:
        return f"{self.text} {self.interval_text}".strip()

    def _formatted(self, value: float) -> str:
        # Round and add 0.0, so that a floating-point error is not shown as "-0.0".
        return format(round(value, 9) + 0.0, self.style)


Cell: TypeAlias = str | Number
Record: TypeAlias = dict[str, str | float | None]


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    """The first cell of each row is the row's name."""
    dense: bool = False
    """The table is so wide that a terminal or LaTeX shows intervals only for Overall."""
    prose: bool = False
    """The cells hold text, and are aligned left."""
    wraps: bool = False
    """Cells may wrap to fit the terminal. Numbers and URLs must never wrap."""


@dataclass(frozen=True)
class Document:
    json: Any
    records: Sequence[Record]
    """The rows of the CSV format, with unrounded values."""
    tables: Sequence[Table]
    notes: Sequence[str]
    """What a reader must know before quoting a score."""
    subset: bool = False
    """The tasks are not the whole benchmark."""
    contaminated: bool = False
    """A model in this document was trained on held-out tasks."""

    def title_of(self, table: Table) -> str:
        marks = []
        if self.contaminated:
            marks.append("contaminated")
        if self.subset:
            marks.append("subset or other data")
        return f"{table.title} ({'; '.join(marks)})" if marks else table.title
