"""The tables of a leaderboard."""

from collections.abc import Sequence
from typing import Any

from labinstruct.analysis.leaderboard import Row, beside_published, ranking, shared_views
from labinstruct.analysis.published import CREDIT, Published
from labinstruct.eval.protocol import HUMAN, VLM, is_papers_judge
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import VIEWS, Number, views_to_json
from labinstruct.report.document import VIEW_TITLES, Cell, Document, Record, Table, record_of
from labinstruct.report.notes import notes_on
from labinstruct.reward.scoring import METRICS

SHORT_TITLES = (
    "Object",
    "Action",
    "State",
    "Physics",
    "Core",
    "Compl.",
    "Scene",
    "Safety",
    "Overall",
)
TIER_NOTE = (
    "Rows are in different tiers only if the 95 % interval of their paired difference in Overall "
    "excludes 0."
)
OTHER_JUDGE = (
    f"Your judge differs from the paper's ({VLM} with the official prompt), so your scores and "
    "the published ones are not comparable."
)


def leaderboard_document(
    results: Sequence[EvalResult], published: bool = False, overall_only: bool = False
) -> Document:
    if published:
        judges = [judge for result in results for judge in result.judges]
        paper_judge = HUMAN if {judge.model for judge in judges} == {HUMAN} else VLM
        rows = beside_published(results, paper_judge)
        notes = [] if all(is_papers_judge(j, paper_judge) for j in judges) else [OTHER_JUDGE]
        method = [
            f"The published rows show the scores of the judge '{paper_judge}'. Their ranks and "
            "tiers use both the VLM's and the human raters' scores, so other models get no rank.",
            CREDIT,
        ]
    else:
        rows, notes = ranking(results), []
        method = [TIER_NOTE] if any(row.tier for row in rows) else []
        if len(shared := shared_views(results)) == 1 and any("pooled" in r.shown for r in rows):
            method.append(
                f"The ranks use only {VIEW_TITLES[shared[0]]}, because some models have no scores "
                "on the other level."
            )
    notes += notes_on(results, [result.views for result in results], method, are_ranked=True)

    records = [
        _fields(row) | {"level": view} | record_of(summary)
        for row in rows
        for view, summary in row.shown.items()
    ]
    views = [view for view in VIEWS if any(view in row.shown for row in rows)]
    # The paper pools only Overall, which the overview already shows.
    own_pool = any("pooled" in Row(result).shown for result in results)
    tables = [_overview(rows, views, has_seeds=any(result.seeds for result in results))]
    if not overall_only:
        tables += [_metrics_table(rows, view) for view in views if own_pool or view != "pooled"]
    json = {"models": list(map(_json, rows)), "notes": notes}
    contaminated = any(result.is_contaminated for result in results)
    return Document(json, records, tables, notes, contaminated=contaminated)


def scope_of(result: EvalResult) -> str:
    """Return the mark of a result that is not one on the whole benchmark, and else ""."""
    if any(judge.simulated for judge in result.judges):
        return "simulated lab"
    return "subset" if result.is_subset else ""


def label_of(result: EvalResult | Published, with_scope: bool = True) -> str:
    if isinstance(result, Published):
        return f"{result.title} (published)"
    marks = ["contaminated"] if result.is_contaminated else []
    if with_scope and (scope := scope_of(result)):
        marks.append(scope)
    return f"{result.name} ({', '.join(marks)})" if marks else result.name


def _fields(row: Row) -> Record:
    result = row.result
    place: Record = {"model": result.name, "mean_rank": row.mean_rank, "tier": row.tier}
    if isinstance(result, Published):
        marks: Record = {"published": True, "subset": False, "judge": result.judge}
        return place | marks | {"contaminated": False, "seeds": 1}
    return place | {
        "published": False,
        "subset": result.is_subset,
        "judge": "; ".join(map(str, result.judges)),
        "contaminated": result.is_contaminated,
        "seeds": len(result.each_seed),
    }


def _json(row: Row) -> dict[str, Any]:
    by_seed = None if isinstance(row.result, Published) else row.result.by_seed
    return _fields(row) | views_to_json(row.result.views) | {"by_seed": by_seed or None}


def _overview(rows: Sequence[Row], views: Sequence[str], has_seeds: bool) -> Table:
    cells: list[list[Cell]] = [
        [
            label_of(row.result),
            *map(row.overall, views),
            *([str(_fields(row)["seeds"])] if has_seeds else []),
            row.result.views["pooled"].coverage_text,
            Number(row.mean_rank, style=".2f"),
            row.tier or "n/a",
        ]
        for row in rows
    ]
    titles = [VIEW_TITLES[view] for view in views]
    if has_seeds:
        titles.append("Seeds")
    return Table("Overall", ["", *titles, "Judged", "Mean rank", "Tier"], cells)


def _metrics_table(rows: Sequence[Row], view: str) -> Table:
    cells: list[list[Cell]] = [
        [label_of(row.result), *map(summary.number, METRICS), summary.coverage_text]
        for row in rows
        if (summary := row.shown.get(view))
    ]
    return Table(VIEW_TITLES[view], ["", *SHORT_TITLES, "Judged"], cells, dense=True)
