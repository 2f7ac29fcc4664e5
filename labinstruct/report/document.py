"""A result that can be shown in any format: terminal, JSON, CSV, Markdown, LaTeX or HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from labinstruct.data.coverage import is_whole_benchmark
from labinstruct.data.task import Task
from labinstruct.eval.result import CONTAMINATED_LABEL, EvalResult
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
    marks: Sequence[str] = ()
    """The labels that apply to all its scores. Each table's title has them."""

    def title_of(self, table: Table) -> str:
        return labelled(table.title, self.marks)


def labelled(name: str, labels: Sequence[str]) -> str:
    return f"{name} ({'; '.join(labels)})" if labels else name


def shared_marks(results: Sequence[EvalResult]) -> list[str]:
    """Return the one label of a row that its table's title repeats."""
    return [CONTAMINATED_LABEL] if any(result.is_contaminated for result in results) else []


def marks_of(results: Sequence[EvalResult], tasks: Sequence[Task]) -> list[str]:
    """Return the labels of one result. Several have theirs in their rows."""
    labels = results[0].labels if len(results) == 1 else shared_marks(results)
    return labels if is_whole_benchmark(tasks) else [*labels, "subset or other data"]


def record_of(summary: Summary) -> Record:
    lowest, highest = summary.bounds["overall"]
    figures = with_intervals({name: summary.number(name) for name in METRICS})
    return {**summary.coverage, **figures, "overall_min": lowest, "overall_max": highest}


def with_intervals(numbers: Mapping[str, Number]) -> Record:
    """Give each value a column, and each end of its interval another."""
    record: Record = {}
    for name, number in numbers.items():
        low, high = number.interval or (None, None)
        record |= {name: number.value, f"{name}_low": low, f"{name}_high": high}
    return record
