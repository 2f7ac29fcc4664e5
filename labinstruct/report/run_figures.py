"""The figures of a report: the curves of its runs, and strips of frames of its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from labinstruct.data.task import Task
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import EvalResult
from labinstruct.report.charts import Chart
from labinstruct.report.leaderboard_tables import label_of, scope_of
from labinstruct.report.run_report import before_and_after
from labinstruct.report.strips import Strip, median_tasks, strips_of
from labinstruct.runs.results import find_task, trained_round


@dataclass(frozen=True)
class Figures:
    results: Sequence[EvalResult]
    charts: Sequence[Chart]
    blocks: Sequence[tuple[Task, Sequence[Strip]]]

    @classmethod
    def of(
        cls,
        results: Sequence[EvalResult],
        charts: Sequence[Chart],
        tasks: Sequence[str],
        reader: Reader,
    ) -> Self:
        """Read all that the figures show, so that a wrong task is refused before any writing."""
        shown = list(results)
        if len(results) == 1 and (found := trained_round(results[0])):
            shown.insert(0, before_and_after(found.run, reader, found.round)[0])
        known = [task.id for task in shown[0].tasks]
        ids = [find_task(known, name, "--tasks", shown[0].name) for name in tasks]
        return cls(shown, charts, strips_of(shown, [*dict.fromkeys(ids)] or median_tasks(shown)))

    def write(self, page: Path) -> list[Path]:
        """A figure has no notes, so it carries the marks of its rows."""
        # It loads matplotlib, which is slow.
        from labinstruct.report.figures import write_curves, write_strips

        scopes = {scope_of(result) for result in self.results}
        mark = scopes.pop() if len(scopes) == 1 else ""
        labels = {result.name: label_of(result, with_scope=not mark) for result in self.results}
        files = []
        if self.charts:
            files += write_curves(page.with_name(f"{page.stem}-curves"), self.charts, labels, mark)
        if self.blocks:
            files += write_strips(page.with_name(f"{page.stem}-strips"), self.blocks, labels, mark)
        return files
