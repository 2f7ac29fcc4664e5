"""The tables of a paired comparison."""

from dataclasses import replace

from labinstruct.analysis.comparison import Comparison
from labinstruct.data.coverage import describe_coverage, is_whole_benchmark
from labinstruct.eval.summary import Number, shown_summaries, views_to_json
from labinstruct.report.document import VIEW_TITLES, Cell, Document, Record, Table, record_of
from labinstruct.report.notes import notes_on
from labinstruct.report.score_tables import metrics_table

SIGNED = "+.1f"
TASKS_SHOWN = 10


def comparison_document(pair: Comparison) -> Document:
    first, second, outcomes = pair.first, pair.second, pair.outcomes()
    subset = not is_whole_benchmark(pair.tasks)
    scope = [describe_coverage(pair.tasks)] if subset else []
    if alone := len(first.judged.keys() ^ second.judged.keys()):
        scope.append(f"Tasks judged on one side only, and left out of both: {alone}.")
    notes = notes_on([first, second], [pair.views], scope)

    names: Record = {"first": first.name, "second": second.name}
    by_seed = {name: side.by_seed or None for name, side in pair.sides.items()}
    json = names | views_to_json(pair.views) | outcomes
    json |= {"tasks": pair.differences, "by_seed": by_seed, "notes": notes}
    records = [
        names
        | {"level": view}
        | {outcome: len(ids) for outcome, ids in pair.outcomes(view).items()}
        | record_of(summary)
        for view, summary in shown_summaries(pair.views).items()
    ]
    tables = [overall_table(pair), differences_table(pair)]
    tables += [_margins(pair, key, outcomes[key]) for key in ("won", "lost") if outcomes[key]]
    contaminated = first.is_contaminated or second.is_contaminated
    return Document(json, records, tables, notes, subset, contaminated)


def overall_table(pair: Comparison) -> Table:
    """Show each side's Overall on the tasks judged on both sides, and the difference."""
    views = shown_summaries(pair.views)
    rows: list[list[Cell]] = [
        [name, *(side.views[view].number() for view in views)] for name, side in pair.sides.items()
    ]
    rows.append(["Difference", *(s.number(style=SIGNED) for s in views.values())])
    rows.append(["Tasks judged", *(s.coverage_text for s in views.values())])
    header = ["", *(VIEW_TITLES[view] for view in views)]
    return Table("Overall, on the tasks judged in both", header, rows)


def differences_table(pair: Comparison) -> Table:
    title = f"{pair.second.name} minus {pair.first.name}, task by task"
    table = metrics_table(title, pair.views, SIGNED)
    outcomes = map(pair.outcomes, shown_summaries(pair.views))
    counts = ("/".join(str(len(ids)) for ids in each.values()) for each in outcomes)
    return replace(table, rows=[*table.rows, ["Won/lost/tied", *counts]])


def _margins(pair: Comparison, outcome: str, ids: list[str]) -> Table:
    rows: list[list[Cell]] = [
        [id_, *(Number(side.judged[id_]["overall"]) for side in pair.sides.values())]
        for id_ in ids[:TASKS_SHOWN]
    ]
    title = f"Tasks {outcome} by {pair.second.name}: the {len(rows)} largest margins of {len(ids)}"
    return Table(title, ["", *pair.sides], rows)
