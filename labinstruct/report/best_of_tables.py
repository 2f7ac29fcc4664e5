"""The score against N of a best-of-N result, as a table and as a chart."""

from collections.abc import Sequence
from dataclasses import replace

from labinstruct.caveats import CaveatKind, texts
from labinstruct.eval.best_of import BestOf
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import shown_summaries
from labinstruct.files import json_bytes
from labinstruct.report.charts import Chart
from labinstruct.report.document import VIEW_TITLES, Cell, Document, Record, Table, record_of


def curves_of(results: Sequence[EvalResult]) -> list[tuple[str, BestOf]]:
    """An evaluation and its best-of row have the same curve, which is listed once."""
    curves = [(result.name, result.best_of) for result in results if result.best_of]
    return list({json_bytes(best.to_json()): (name, best) for name, best in curves}.values())


def with_best_of(document: Document, name: str, best: BestOf) -> Document:
    """Add the score against N to a document about one result."""
    records: list[Record] = [
        {"by": f"best_of_{n}", "group": view} | record_of(summary)
        for n, views in best.by_n.items()
        for view, summary in shown_summaries(views).items()
    ]
    caveats = texts(caveat for caveat in best.chosen.caveats if caveat.kind is CaveatKind.BEST_OF)
    return replace(
        document,
        json=document.json and document.json | {"best_of": best.to_json()},
        records=[*document.records, *records],
        tables=[*document.tables, _table(name, best)],
        notes=[*dict.fromkeys([*document.notes, *caveats])],
    )


def best_of_chart(name: str, best: BestOf) -> Chart:
    lines, bands = {}, {}
    for view in shown_summaries(best.chosen.views):
        numbers = {n: views[view].number() for n, views in best.by_n.items()}
        title = VIEW_TITLES[view]
        lines[title] = [(n, each.value) for n, each in numbers.items() if each.value is not None]
        bands[title] = [(n, *each.interval) for n, each in numbers.items() if each.interval]
    return Chart(_title(name), "N", lines, (0, 100), bands)


def _table(name: str, best: BestOf) -> Table:
    shown = shown_summaries(best.chosen.views)
    rows: list[list[Cell]] = [
        [f"N = {n}", *(views[view].number() for view in shown)] for n, views in best.by_n.items()
    ]
    rows.append(["Tasks judged", *(summary.coverage_text for summary in shown.values())])
    return Table(_title(name), ["", *(VIEW_TITLES[view] for view in shown)], rows)


def _title(name: str) -> str:
    return f"Overall against N for {name}, under the second judge"
