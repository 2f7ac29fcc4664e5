"""The quality of one result, or of two with their paired difference, as a table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from labinstruct.analysis.quality.measures import MEASURES
from labinstruct.analysis.quality.meter import QualityMeter
from labinstruct.analysis.seeds import paired_seeds
from labinstruct.data.groups import source_of
from labinstruct.errors import InputError
from labinstruct.eval.intervals import Array, mean_intervals
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import Number
from labinstruct.report.document import Cell, Document, Record, Table, with_intervals


@dataclass(frozen=True)
class Column:
    title: str
    numbers: dict[str, Number]

    @classmethod
    def of(
        cls, title: str, values: Array, sources: list[str], seeds: Sequence[Array], style: str
    ) -> Self:
        """The arguments are those of `mean_intervals`."""
        means, intervals = values.mean(0).tolist(), mean_intervals(values, sources, seeds)
        numbers = {
            name: Number(means[index], intervals[index] if intervals else None, style)
            for index, name in enumerate(MEASURES)
        }
        return cls(title, numbers)

    def to_json(self) -> dict[str, Any]:
        means = {name: number.value for name, number in self.numbers.items()}
        return means | {"intervals": {name: n.interval for name, n in self.numbers.items()}}


def with_quality(
    document: Document, results: Sequence[EvalResult], meter: QualityMeter
) -> Document:
    """Add the quality of one result or of two, on the tasks that all their seeds have."""
    measured = [[meter.by_task(seed) for seed in result.each_seed] for result in results]
    every_seed = [seed for side in measured for seed in side]
    tasks = [t for t in results[0].tasks if all(t.id in seed for seed in every_seed)]
    if not tasks:
        raise InputError("No task is judged, so --quality has no video. Finish the evaluation.")
    sources = list(map(source_of, tasks))
    # Each side is [seeds, tasks, measures].
    sides = [np.array([[seed[task.id] for task in tasks] for seed in side]) for side in measured]

    columns = [
        Column.of(result.name, side.mean(0), sources, [side], ".2f")
        for result, side in zip(results, sides, strict=True)
    ]
    json: dict[str, Any] = {"encoder": meter.encoder, "tasks": len(tasks)}
    if len(sides) == 1:
        json |= columns[0].to_json()
    else:
        difference = sides[1].mean(0) - sides[0].mean(0)
        seeds = [sides[1] - sides[0]] if paired_seeds(*results) else sides
        columns.append(Column.of("Difference", difference, sources, seeds, "+.2f"))
        keys = ("first", "second", "difference")
        json |= {key: column.to_json() for key, column in zip(keys, columns, strict=True)}

    rows: list[list[Cell]] = [
        [column.title, *(column.numbers[name] for name in MEASURES)] for column in columns
    ]
    records: list[Record] = [
        {"by": "quality", "group": column.title} | with_intervals(column.numbers)
        for column in columns
    ]
    header = ["", *(name.capitalize() for name in MEASURES)]
    note = (
        f"Consistency is the similarity of a video to its first frame, by {meter.encoder}. Flicker "
        "and motion are in % of a pixel's range. A frozen video has the best consistency and "
        "flicker, so read them together with motion."
    )
    return replace(
        document,
        json=document.json | {"quality": json},
        records=[*document.records, *records],
        tables=[*document.tables, Table(f"Video quality on {len(tasks)} tasks", header, rows)],
        notes=[*document.notes, note],
    )
