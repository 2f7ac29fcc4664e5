"""Rank models and group them into tiers, by the paper's method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from math import inf
from statistics import fmean
from typing import Any

from labinstruct.eval.analysis.comparison import settings_notes
from labinstruct.eval.analysis.published import (
    CREDIT,
    HUMAN,
    VLM,
    is_papers_judge,
    published_models,
)
from labinstruct.eval.analysis.statistics import ranks
from labinstruct.eval.entries import Entry
from labinstruct.eval.report.document import Cell, Document, Number, Record, Table
from labinstruct.eval.report.score_tables import instruction_notes, interval_note, judge_notes
from labinstruct.eval.summary import VIEW_TITLES, VIEWS, Summary, shown_summaries, views_to_json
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

    @property
    def fields(self) -> Record:
        keys = ("model", "mean_rank", "tier", "published", "subset", "judge", "contaminated")
        return {key: getattr(self, key) for key in keys}

    @property
    def shown(self) -> dict[str, Summary]:
        return shown_summaries(self.views)

    def overall(self, view: str) -> Number:
        """A result of one level has no pooled Overall, to show or to be ranked by."""
        return self.shown[view].number() if view in self.shown else Number(None)


def tiers(mean_ranks: Sequence[float]) -> list[str]:
    """Return each model's tier. The sorted mean ranks are split at their two largest gaps."""
    steps = pairwise(sorted(set(mean_ranks)))
    widest = sorted(steps, key=lambda step: round(step[0] - step[1], 9))[: TIERS - 1]
    return [f"T{sum(rank > below for below, _ in widest)}" for rank in mean_ranks]


def leaderboard(entries: Sequence[Entry], published: bool) -> Document:
    rows = [_row(entry) for entry in entries]
    notes = _warnings(entries)
    if published:
        judges = [judge for entry in entries for judge in entry.board.judges]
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
        if len(shared) == 1 and any("pooled" in row.shown for row in rows):
            notes.append(
                f"The ranks use only {VIEW_TITLES[shared[0]]}, because some models have no scores "
                "on the other level."
            )
    # The user's rows come before the published rows, because their judge or tasks may differ.
    rows.sort(key=lambda row: (row.published, row.mean_rank or 0, _by_overall(row)))
    if entries:
        summaries = (summary for row in rows for summary in row.views.values())
        notes += [*judge_notes(entry.board for entry in entries), interval_note(summaries)]

    json: dict[str, Any] = {
        "models": [r.fields | views_to_json(r.views) for r in rows],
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
    tables = [
        _overview(rows, views),
        *(_metrics_table(rows, view) for view in views if own_pool or view != "pooled"),
    ]
    contaminated = any(entry.board.is_contaminated for entry in entries)
    return Document(json, records, tables, notes, contaminated=contaminated)


def _row(entry: Entry) -> Row:
    board = entry.board
    contaminated = board.is_contaminated
    marks = ["contaminated"] if contaminated else []
    if any(judge.simulated for judge in board.judges):
        marks.append("simulated lab")
    elif board.is_subset:
        marks.append("subset")
    label = f"{entry.name} ({', '.join(marks)})" if marks else entry.name
    judges = "; ".join(map(str, board.judges))
    return Row(
        entry.name, label, board.views, judges, subset=board.is_subset, contaminated=contaminated
    )


def _published_rows(judge: str) -> list[Row]:
    models = published_models()
    rows = [Row(m.model, f"{m.name} (published)", m.views[judge], judge, True) for m in models]
    return _ranked(
        rows, [[m.views[j][view] for m in models] for j in (VLM, HUMAN) for view in VIEWS]
    )


def _ranked(rows: Sequence[Row], views: Sequence[Sequence[Summary]]) -> list[Row]:
    """Add a mean rank and a tier to each row, from views in which every row has a score."""
    places = [ranks([s.metrics["overall"] for s in view if s.metrics]) for view in views]
    if not places:
        return list(rows)
    means = [fmean(own) for own in zip(*places, strict=True)]
    named = tiers(means) if len(rows) >= TIERS else [None] * len(rows)
    return [replace(r, mean_rank=m, tier=t) for r, m, t in zip(rows, means, named, strict=True)]


def _by_overall(row: Row) -> list[float]:
    """Sort by pooled Overall, then by each level's. A row without a score comes last."""
    overalls = (row.overall(view).value for view in ("pooled", "L1", "L2"))
    return [inf if overall is None else -overall for overall in overalls]


def _warnings(entries: Sequence[Entry]) -> list[str]:
    boards = [entry.board for entry in entries]
    notes = settings_notes(entries) + instruction_notes(boards)
    if any(a.judges != b.judges for a, b in combinations(boards, 2)):
        notes.append("These models had different judges, which may affect their order.")
    scored = {frozenset((t.id, t.checklist) for t in b.tasks if t.id in b.judged) for b in boards}
    if len(scored) > 1:
        notes.append(
            "These models were scored on different tasks. "
            "Use `compare` to compare two models on the tasks that they share."
        )
    for note in dict.fromkeys(note for board in boards for note in board.notes):
        names = [entry.name for entry in entries if note in entry.board.notes]
        notes.append(f"{', '.join(names)}: {note}")
    return notes


def _overview(rows: Sequence[Row], views: Sequence[str]) -> Table:
    cells: list[list[Cell]] = [
        [
            row.label,
            *map(row.overall, views),
            row.views["pooled"].coverage_text,
            Number(row.mean_rank, style=".2f"),
            row.tier or "n/a",
        ]
        for row in rows
    ]
    titles = (VIEW_TITLES[view] for view in views)
    return Table("Overall", ["", *titles, "Judged", "Mean rank", "Tier"], cells)


def _metrics_table(rows: Sequence[Row], view: str) -> Table:
    cells: list[list[Cell]] = [
        [row.label, *map(row.views[view].number, METRICS), row.views[view].coverage_text]
        for row in rows
        if view in row.shown
    ]
    return Table(VIEW_TITLES[view], ["", *SHORT_TITLES, "Judged"], cells, dense=True)
