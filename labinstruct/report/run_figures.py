"""The figures of a report: the curves of its runs, and strips of frames of its results."""

from collections.abc import Callable, Sequence
from pathlib import Path

from labinstruct.eval.reader import Reader
from labinstruct.eval.result import EvalResult
from labinstruct.report.curves import Curves
from labinstruct.report.leaderboard_tables import label_of, scope_of
from labinstruct.report.run_report import before_and_after
from labinstruct.report.strips import median_tasks, strips_of
from labinstruct.runs.results import find_task, trained_round


def prepare_figures(
    results: Sequence[EvalResult], curves: Curves, tasks: Sequence[str], reader: Reader
) -> Callable[[Path], list[Path]]:
    """Refuse a wrong task before any writing. Return what writes the figures beside a page."""
    from labinstruct.report.figures import write_curves, write_strips  # matplotlib loads slowly

    shown = list(results)
    if len(results) == 1 and (found := trained_round(results[0])):
        shown.insert(0, before_and_after(found.run, reader, found.round)[0])
    known = [task.id for task in shown[0].tasks]
    ids = [find_task(known, name, "--tasks", shown[0].name) for name in tasks]
    charts, blocks = curves.on_test, strips_of(shown, [*dict.fromkeys(ids)] or median_tasks(shown))

    # A figure has no notes, so it carries the marks of its rows.
    scopes = {scope_of(result) for result in shown}
    mark = scopes.pop() if len(scopes) == 1 else ""
    labels = {row.name: label_of(row, with_scope=not mark) for row in [*curves.legend, *shown]}

    def write(page: Path) -> list[Path]:
        files = []
        if charts:
            files += write_curves(page.with_name(f"{page.stem}-curves"), charts, labels, mark)
        if blocks:
            files += write_strips(page.with_name(f"{page.stem}-strips"), blocks, labels, mark)
        return files

    return write
