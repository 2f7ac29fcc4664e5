"""The tables of a leaderboard."""

from collections.abc import Mapping, Sequence
from typing import Any

from labinstruct.analysis.leaderboard import Row, beside_published, ranking, shared_views
from labinstruct.analysis.published import CREDIT, Published
from labinstruct.eval.protocol import HUMAN, VLM
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import VIEWS, Number, views_to_json
from labinstruct.report.document import (
    VIEW_TITLES,
    Cell,
    Document,
    Record,
    Table,
    labelled,
    record_of,
    shared_marks,
)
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
OPEN_RANK = "A row has no rank if the verdicts on unjudged videos could change it."


def leaderboard_document(
    results: Sequence[EvalResult], published: bool = False, overall_only: bool = False
) -> Document:
    apart: dict[str, list[str]] = {}
    rank_title = "Mean rank"
    if published:
        paper_judge = HUMAN if results and all(map(_is_rated, results)) else VLM
        apart = {r.name: found for r in results if (found := _departures(r, paper_judge))}
        rows = beside_published([r for r in results if r.name not in apart], paper_judge)
        method = [
            f"The published rows show the scores of the judge '{paper_judge}'. Their ranks and "
            "tiers use both the VLM's and the human raters' scores, so other models get no rank.",
            CREDIT,
        ]
    else:
        rows = ranking(results)
        method = [TIER_NOTE] if any(row.tier for row in rows) else []
        if (shared := shared_views(results)) and not all(row.mean_rank for row in rows):
            method.append(OPEN_RANK)
        if len(shared) == 1:
            rank_title = f"Rank on {VIEW_TITLES[shared[0]]}"
    notes = notes_on(results, [result.views for result in results], method)
    others = [Row(result) for result in results if result.name in apart]
    tables = _tables(rows, rank_title, overall_only)
    if others:
        tables = [_apart(others, apart), *tables]

    rows = [*others, *rows]
    records = [
        _fields(row) | {"level": view} | record_of(summary)
        for row in rows
        for view, summary in row.shown.items()
    ]
    json = {"models": list(map(_json, rows)), "notes": notes}
    return Document(json, records, tables, notes, shared_marks(results))


def scope_of(result: EvalResult) -> str:
    """Return the mark of a result that is not one on the whole benchmark, and else ""."""
    if any(judge.simulated for judge in result.judges):
        return "simulated lab"
    return "subset" if result.is_subset else ""


def label_of(result: EvalResult | Published, with_scope: bool = True) -> str:
    if isinstance(result, Published):
        return f"{result.title} (published)"
    scope = [scope_of(result)] if with_scope and scope_of(result) else []
    return labelled(result.name, [*result.labels, *scope])


def _is_rated(result: EvalResult) -> bool:
    return {judge.model for judge in result.judges} == {HUMAN}


def _departures(result: EvalResult, paper_judge: str) -> list[str]:
    """The paper has one table for its VLM, and another for its raters."""
    in_the_other = ["judge"] if _is_rated(result) and paper_judge != HUMAN else []
    return [*dict.fromkeys([*in_the_other, *result.departures])]


def _fields(row: Row) -> Record:
    result = row.result
    place: Record = {"model": result.name, "mean_rank": row.mean_rank, "tier": row.tier}
    if isinstance(result, Published):
        marks: Record = {"published": True, "subset": False, "judge": result.judge}
        return place | marks | {"contaminated": False, "seeds": 1, "labels": "", "differences": ""}
    return place | {
        "published": False,
        "subset": result.is_subset,
        "judge": "; ".join(map(str, result.judges)),
        "contaminated": result.is_contaminated,
        "seeds": len(result.each_seed),
        "labels": "; ".join(result.labels),
        "differences": "; ".join(result.departures),
    }


def _json(row: Row) -> dict[str, Any]:
    result, fields = row.result, {k: v for k, v in _fields(row).items() if k != "differences"}
    own: dict[str, Any] = {"by_seed": None, "labels": [], "protocol": None}
    if isinstance(result, EvalResult):
        own = {
            "by_seed": result.by_seed or None,
            "labels": result.labels,
            "protocol": result.protocol,
        }
    return fields | views_to_json(result.views) | own


def _views_of(rows: Sequence[Row]) -> list[str]:
    return [view for view in VIEWS if any(view in row.shown for row in rows)]


def _tables(rows: Sequence[Row], rank_title: str, overall_only: bool) -> list[Table]:
    own = [row for row in rows if isinstance(row.result, EvalResult)]
    # The paper pools only Overall, which the overview already shows.
    views = [view for view in _views_of(rows) if view != "pooled" or view in _views_of(own)]
    return [
        _overview(rows, rank_title),
        *(_metrics_table(rows, view) for view in views if not overall_only),
    ]


def _apart(rows: Sequence[Row], departures: Mapping[str, Sequence[str]]) -> Table:
    views = _views_of(rows)
    cells: list[list[Cell]] = [
        [
            label_of(row.result),
            *map(row.overall, views),
            row.result.views["pooled"].coverage_text,
            str(_fields(row)["judge"]),
            ", ".join(departures[row.result.name]),
        ]
        for row in rows
    ]
    header = ["", *(VIEW_TITLES[view] for view in views), "Judged", "Judge", "Differs in"]
    return Table("Overall, not by the paper's protocol", header, cells)


def _overview(rows: Sequence[Row], rank_title: str) -> Table:
    views, has_seeds = _views_of(rows), any(_fields(row)["seeds"] != 1 for row in rows)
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
    return Table("Overall", ["", *titles, "Judged", rank_title, "Tier"], cells)


def _metrics_table(rows: Sequence[Row], view: str) -> Table:
    cells: list[list[Cell]] = [
        [label_of(row.result), *map(summary.number, METRICS), summary.coverage_text]
        for row in rows
        if (summary := row.shown.get(view))
    ]
    return Table(VIEW_TITLES[view], ["", *SHORT_TITLES, "Judged"], cells, dense=True)
