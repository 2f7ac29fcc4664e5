"""The tables of a paired comparison."""

from collections.abc import Sequence
from dataclasses import replace

from labinstruct.analysis.comparison import Comparison
from labinstruct.eval.summary import VIEWS, Number, shown_summaries, views_to_json
from labinstruct.report.document import (
    VIEW_TITLES,
    Cell,
    Document,
    Record,
    Table,
    labelled,
    marks_of,
    record_of,
)
from labinstruct.report.notes import notes_on
from labinstruct.report.score_tables import metrics_table

SIGNED = "+.1f"
TASKS_SHOWN = 10


def comparison_document(pair: Comparison) -> Document:
    first, second, outcomes = pair.first, pair.second, pair.outcomes()
    scope = []
    if len(pair.tasks) < max(len(first.tasks), len(second.tasks)):
        scope.append(f"Both sides are shown on the {len(pair.tasks):,} tasks that they share.")
    if pair.by_seed:
        scope.append("Both sides have the same seeds, so the interval is that of paired seeds.")
    notes = notes_on([*pair.sides.values()], [pair.views], scope)

    names: Record = {"first": first.name, "second": second.name}
    by_seed = {name: side.by_seed or None for name, side in pair.sides.items()}
    json = names | views_to_json(pair.views) | outcomes
    labels = {name: side.labels for name, side in pair.sides.items()}
    json |= {"tasks": pair.differences, "by_seed": by_seed, "labels": labels, "notes": notes}
    records = [
        names
        | {"level": view}
        | {f"{key}_labels": "; ".join(labels[str(name)]) for key, name in names.items()}
        | {outcome: len(ids) for outcome, ids in pair.outcomes(view).items()}
        | record_of(summary)
        for view, summary in shown_summaries(pair.views).items()
    ]
    tables = [overall_table(pair), differences_table(pair), *seed_tables(pair)]
    tables += [_margins(pair, key, outcomes[key]) for key in ("won", "lost") if outcomes[key]]
    return Document(json, records, tables, notes, marks_of([first, second], pair.tasks))


def overall_table(pair: Comparison) -> Table:
    """Show each side's Overall, and their difference on the videos that are judged in both."""
    views = shown_summaries(pair.views)
    rows: list[list[Cell]] = [
        [labelled(name, side.labels), *(side.views[view].number() for view in views)]
        for name, side in pair.sides.items()
    ]
    rows.append(["Difference", *(s.number(style=SIGNED) for s in views.values())])
    rows.append(["Tasks judged in both", *(s.coverage_text for s in views.values())])
    if not all(summary.is_settled for summary in views.values()):
        scores = (replace(s, are_differences=False, intervals=None) for s in views.values())
        rows.append(["Difference on all tasks", *(s.number(style=SIGNED) for s in scores)])
    return Table("Overall", ["", *(VIEW_TITLES[view] for view in views)], rows)


def differences_table(pair: Comparison) -> Table:
    first, second = (labelled(side.name, side.labels) for side in (pair.first, pair.second))
    title = f"{second} minus {first}, task by task"
    table = metrics_table(title, pair.views, SIGNED)
    outcomes = map(pair.outcomes, shown_summaries(pair.views))
    counts = ("/".join(str(len(ids)) for ids in each.values()) for each in outcomes)
    return replace(table, rows=[*table.rows, ["Won/lost/tied", *counts]])


def seed_tables(pair: Comparison) -> list[Table]:
    rows: list[list[Cell]] = [
        [
            f"Seed {seed}",
            *(side.views["pooled"].number() for side in each.sides.values()),
            each.views["pooled"].number(style=SIGNED),
        ]
        for seed, each in pair.by_seed.items()
    ]
    title = "Overall within each seed, on the videos judged in both"
    return [Table(title, ["", *pair.sides, "Difference"], rows)] if rows else []


def pairs_tables(pairs: Sequence[Comparison]) -> list[Table]:
    shown = [shown_summaries(pair.views) for pair in pairs]
    views = [view for view in VIEWS if any(view in each for each in shown)]
    rows: list[list[Cell]] = [
        [
            f"{pair.second.name} minus {pair.first.name}{', seeds paired' * bool(pair.by_seed)}",
            *(each[view].number(style=SIGNED) if view in each else "n/a" for view in views),
            pair.views["pooled"].coverage_text,
        ]
        for pair, each in zip(pairs, shown, strict=True)
    ]
    header = ["", *(VIEW_TITLES[view] for view in views), "Judged"]
    return [Table("Differences in Overall, task by task", header, rows)] if rows else []


def _margins(pair: Comparison, outcome: str, ids: list[str]) -> Table:
    rows: list[list[Cell]] = [
        [id_, *(Number(side.judged[id_]["overall"]) for side in pair.judged_in_both.values())]
        for id_ in ids[:TASKS_SHOWN]
    ]
    title = f"Tasks {outcome} by {pair.second.name}: the {len(rows)} largest margins of {len(ids)}"
    return Table(title, ["", *pair.sides], rows)
