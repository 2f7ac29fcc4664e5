"""A result that can be shown in any format: terminal, JSON, CSV, Markdown, LaTeX or HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from labinstruct.eval.summary import Number, Summary
from labinstruct.reward.scoring import METRICS

VIEW_TITLES = {"L1": "Level 1", "L2": "Level 2", "pooled": "Pooled"}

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


def record_of(summary: Summary) -> Record:
    return {**summary.coverage, **with_bounds({name: summary.number(name) for name in METRICS})}


def with_bounds(numbers: Mapping[str, Number]) -> Record:
    """Give each value a column, and each end of its interval another."""
    record: Record = {}
    for name, number in numbers.items():
        low, high = number.interval or (None, None)
        record |= {name: number.value, f"{name}_low": low, f"{name}_high": high}
    return record
