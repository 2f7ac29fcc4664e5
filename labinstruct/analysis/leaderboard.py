"""Rank models and group them into tiers, by the paper's method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, pairwise
from math import inf
from statistics import fmean
from typing import Any, TypeAlias

from labinstruct.analysis.comparison import Comparison, can_be_paired, difference_notes, seeds_notes
from labinstruct.analysis.published import CREDIT, published_models
from labinstruct.analysis.statistics import ranks
from labinstruct.eval.protocol import HUMAN, VLM, is_papers_judge
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import VIEW_TITLES, VIEWS, Summary, shown_summaries, views_to_json
from labinstruct.report.document import Cell, Document, Number, Record, Table
from labinstruct.report.score_tables import interval_note, judge_notes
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
TIERS = 3
TIER_NOTE = (
    "Rows are in different tiers only if the 95 % interval of their paired difference in Overall "
    "excludes 0."
)

Beats: TypeAlias = Callable[[int, int], bool]
"""Whether the row at the first index is better than that at the second, beyond noise."""


@dataclass(frozen=True)
class Row:
    model: str
    label: str
    views: Mapping[str, Summary]
    judge: str
    published: bool = False
    subset: bool = False
    contaminated: bool = False
    mean_rank: float | None = None
    tier: str | None = None
    seeds: int = 1
    by_seed: Mapping[str, Any] | None = None

    @property
    def fields(self) -> Record:
        keys = ("model", "mean_rank", "tier", "published", "subset", "judge", "contaminated")
        return {key: getattr(self, key) for key in (*keys, "seeds")}

    @property
    def shown(self) -> dict[str, Summary]:
        return shown_summaries(self.views)

    def overall(self, view: str) -> Number:
        """A result of one level has no pooled Overall, to show or to be ranked by."""
        return self.shown[view].number() if view in self.shown else Number(None)


def tiers(mean_ranks: Sequence[float], beats: Beats) -> list[str]:
    """Return each model's tier. The sorted mean ranks are split at their two largest gaps.

    A gap counts only if every model above it beats every model below it.
    """

    def separates(last_above: float) -> bool:
        above = [row for row, rank in enumerate(mean_ranks) if rank <= last_above]
        below = [row for row, rank in enumerate(mean_ranks) if rank > last_above]
        return all(beats(better, worse) for better in above for worse in below)

    gaps = sorted(pairwise(sorted(set(mean_ranks))), key=lambda gap: round(gap[0] - gap[1], 9))
    cuts = list(islice(filter(separates, (start for start, _ in gaps)), TIERS - 1))
    return [f"T{sum(rank > cut for cut in cuts)}" for rank in mean_ranks]


def leaderboard(
    entries: Sequence[EvalResult], published: bool, overall_only: bool = False
) -> Document:
    rows = [_row(entry) for entry in entries]
    notes = ranking_notes(entries) + _own_notes(entries)
    if published:
        judges = [judge for entry in entries for judge in entry.judges]
        paper_judge = HUMAN if {judge.model for judge in judges} == {HUMAN} else VLM
        if not all(is_papers_judge(judge, paper_judge) for judge in judges):
            notes.insert(
                0,
                f"Your judge differs from the paper's ({VLM} with the official prompt), so "
                "your scores and the published ones are not comparable.",
            )
        rows += _published_rows(paper_judge)
        notes += [
            f"The published rows show the scores of the judge '{paper_judge}'. Their ranks and "
            "tiers use both the VLM's and the human raters' scores, so other models get no rank.",
            CREDIT,
        ]
    else:
        shared = [v for v in VIEWS if all(row.overall(v).value is not None for row in rows)]
        rows = _ranked(rows, [[row.views[view] for row in rows] for view in shared])
        if shared and len(rows) >= TIERS and all(row.views[shared[-1]].intervals for row in rows):
            rows = _in_tiers(rows, _beats(entries, shared[-1]))
            notes.append(TIER_NOTE)
        if len(shared) == 1 and any("pooled" in row.shown for row in rows):
            notes.append(
                f"The ranks use only {VIEW_TITLES[shared[0]]}, because some models have no scores "
                "on the other level."
            )
    # The user's rows come before the published rows, because their judge or tasks may differ.
    rows.sort(key=lambda row: (row.published, row.mean_rank or 0, _by_overall(row)))
    if entries:
        summaries = (summary for row in rows for summary in row.views.values())
        boards = list(entries)
        notes += [*seeds_notes(boards), *judge_notes(boards), interval_note(summaries)]

    json: dict[str, Any] = {
        "models": [r.fields | views_to_json(r.views) | {"by_seed": r.by_seed} for r in rows],
        "notes": notes,
    }
    records = [
        row.fields | {"level": view} | summary.to_record()
        for row in rows
        for view, summary in row.shown.items()
    ]
    views = [view for view in VIEWS if any(view in row.shown for row in rows)]
    # The paper pools only Overall, which the overview already shows.
    own_pool = any("pooled" in row.shown for row in rows if not row.published)
    tables = [_overview(rows, views)]
    if not overall_only:
        tables += [_metrics_table(rows, view) for view in views if own_pool or view != "pooled"]
    contaminated = any(entry.is_contaminated for entry in entries)
    return Document(json, records, tables, notes, contaminated=contaminated)


def scope_of(board: EvalResult) -> str:
    """Return the mark of a result that is not one on the whole benchmark, and else ""."""
    if any(judge.simulated for judge in board.judges):
        return "simulated lab"
    return "subset" if board.is_subset else ""


def label_of(entry: EvalResult, with_scope: bool = True) -> str:
    marks = ["contaminated"] if entry.is_contaminated else []
    if with_scope and (scope := scope_of(entry)):
        marks.append(scope)
    return f"{entry.name} ({', '.join(marks)})" if marks else entry.name


def _row(entry: EvalResult) -> Row:
    board = entry
    return Row(
        entry.name,
        label_of(entry),
        board.views,
        "; ".join(map(str, board.judges)),
        subset=board.is_subset,
        contaminated=board.is_contaminated,
        seeds=len(entry.each_seed),
        by_seed=board.by_seed or None,
    )


def _published_rows(judge: str) -> list[Row]:
    models = published_models()
    rows = [Row(m.model, f"{m.name} (published)", m.views[judge], judge, True) for m in models]
    views = [[m.views[j][view] for m in models] for j in (VLM, HUMAN) for view in VIEWS]
    # The paper gives no scores by task, so nothing is known about their noise.
    return _in_tiers(_ranked(rows, views), beats=lambda above, below: True)


def _ranked(rows: Sequence[Row], views: Sequence[Sequence[Summary]]) -> list[Row]:
    """Add a mean rank to each row, from views in which every row has a score."""
    places = [ranks([s.metrics["overall"] for s in view if s.metrics]) for view in views]
    if not places:
        return list(rows)
    means = [fmean(own) for own in zip(*places, strict=True)]
    return [replace(row, mean_rank=mean) for row, mean in zip(rows, means, strict=True)]


def _in_tiers(rows: Sequence[Row], beats: Beats) -> list[Row]:
    named = tiers([row.mean_rank or 0 for row in rows], beats)
    return [replace(row, tier=tier) for row, tier in zip(rows, named, strict=True)]


def _beats(entries: Sequence[EvalResult], view: str) -> Beats:
    @cache
    def beats(above: int, below: int) -> bool:
        pair = entries[below], entries[above]
        interval = can_be_paired(*pair) and Comparison(*pair).views[view].number().interval
        return bool(interval and interval[0] > 0)

    return beats


def _by_overall(row: Row) -> list[float]:
    """Sort by pooled Overall, then by each level's. A row without a score comes last."""
    overalls = (row.overall(view).value for view in ("pooled", "L1", "L2"))
    return [inf if overall is None else -overall for overall in overalls]


def ranking_notes(entries: Sequence[EvalResult]) -> list[str]:
    """Unlike a comparison, a ranking does not keep to the tasks that all results have."""
    notes = difference_notes(entries)
    scored = {frozenset((t.id, t.checklist) for t in b.tasks if t.id in b.judged) for b in entries}
    if len(scored) > 1:
        notes.append(
            "These models were scored on different tasks. "
            "Use `compare` to compare two models on the tasks that they share."
        )
    return notes


def _own_notes(entries: Sequence[EvalResult]) -> list[str]:
    names: dict[str, list[str]] = {}
    for entry in entries:
        for note in entry.notes:
            names.setdefault(note, []).append(entry.name)
    return [f"{', '.join(dict.fromkeys(whose))}: {note}" for note, whose in names.items()]


def _overview(rows: Sequence[Row], views: Sequence[str]) -> Table:
    has_seeds = any(row.seeds > 1 for row in rows)
    cells: list[list[Cell]] = [
        [
            row.label,
            *map(row.overall, views),
            *([str(row.seeds)] if has_seeds else []),
            row.views["pooled"].coverage_text,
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
        [row.label, *map(row.views[view].number, METRICS), row.views[view].coverage_text]
        for row in rows
        if view in row.shown
    ]
    return Table(VIEW_TITLES[view], ["", *SHORT_TITLES, "Judged"], cells, dense=True)
