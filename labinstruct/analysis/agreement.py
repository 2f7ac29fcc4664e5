"""How well two judges agree, on single checklist items and on Overall scores."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeAlias

from labinstruct.analysis.pairing import Pair, pair_results
from labinstruct.analysis.published import CREDIT, published_models
from labinstruct.analysis.statistics import cohens_kappa, pearson, ranks, spearman
from labinstruct.caveats import texts
from labinstruct.data.coverage import describe_coverage, is_whole_benchmark
from labinstruct.data.task import Dimension
from labinstruct.eval.protocol import HUMAN, VLM
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import VIEW_TITLES, VIEWS, shown_views
from labinstruct.report.document import Cell, Document, Number, Record, Table
from labinstruct.reward.verdicts import Answer, Verdict

MIN_MODELS = 3
"""With this many models, scores are correlated over models. With fewer, over videos."""
SCORE_COLUMNS = {
    "count": ("Pairs", ".0f"),
    "pearson": ("Pearson", ".3f"),
    "spearman": ("Spearman", ".3f"),
    "mae": ("MAE", ".2f"),
    "max_rank_shift": ("Max rank shift", "g"),
    "top3_overlap": ("Top 3 shared", ".0f"),
}
ITEM_COLUMNS = {
    "count": ("Items", ".0f"),
    "agreement": ("Agree %", ".1f"),
    "kappa": ("Kappa", ".3f"),
    "first_yes": ("First yes %", ".1f"),
    "second_yes": ("Second yes %", ".1f"),
    "leniency": ("Leniency", "+.1f"),
}

Measures: TypeAlias = dict[str, float | None]


def published_agreement() -> Document:
    """Compare the paper's VLM judge with its human raters, from the published scores."""

    def overalls(view: str) -> list[tuple[float, float]]:
        sides = (
            [m.views[j][view].number().value or 0 for m in published_models()] for j in (VLM, HUMAN)
        )
        return list(zip(*sides, strict=True))

    views = {view: _score_agreement(overalls(view), over_models=True) for view in VIEWS}
    table = _table(
        f"Published: {VLM} against human raters, on the Overall of each model", views, SCORE_COLUMNS
    )
    json = {**views, "over": "models", "notes": [CREDIT]}
    return Document(json, _records("models", views), [table], [CREDIT])


def agreement(first: Sequence[EvalResult], second: Sequence[EvalResult]) -> Document:
    """Compare two judges. Each side holds one judge's verdicts on one or more models."""
    pairing = pair_results(first, second)
    models = [model for model in pairing.models if model.videos]
    by_model = [model.videos for model in models]
    videos = [pair for pairs in by_model for pair in pairs]
    over_models = len(models) >= MIN_MODELS
    over = "models" if over_models else "videos"
    units = by_model if over_models else [[pair] for pair in videos]
    views = {view: _score_agreement(_overalls(units, view), over_models) for view in VIEWS}
    answers = [both for a, b in videos for both in zip(a.answers, b.answers, strict=True)]
    items = {"All": _item_agreement(answers)} | {
        dimension.value: _item_agreement(
            [both for both in answers if both[0].item.dimension is dimension]
        )
        for dimension in Dimension
    }

    tasks = list({a.task.id: a.task for a, _ in videos}.values())
    coverage = {
        "judged": sum(len({a.name for a, _ in pairs}) for pairs in by_model),
        "total": sum(len({s.name for s in m.first.samples}) for m in pairing.models),
    }
    judges = [
        "; ".join(dict.fromkeys(str(j) for e in side for j in e.judges)) for side in (first, second)
    ]
    boards = [*first, *second]
    subset = not is_whole_benchmark(tasks)
    notes = texts(caveat for board in boards for caveat in board.judge_caveats)
    notes += texts(caveat for board in boards for caveat in board.caveats)
    if subset:
        notes.append(describe_coverage(tasks))
    notes += [
        f"Videos judged by both: {coverage['judged']} of {coverage['total']}.",
        f"Models: {', '.join(model.first.name for model in models)}.",
        *pairing.notes,
        f"First judge: {judges[0]}. Second judge: {judges[1]}.",
        "Leniency is the first judge's share of yes answers minus the second judge's share.",
    ]
    json = {
        **views,
        "over": over,
        "items": items["All"],
        "dimensions": {dimension.value: items[dimension] for dimension in Dimension},
        "coverage": coverage,
        "notes": notes,
    }
    shown = shown_views(views, lambda measures: measures["count"])
    tables = [
        _table("Agreement on checklist items", items, ITEM_COLUMNS),
        _table(f"Agreement on Overall, over {over}", shown, SCORE_COLUMNS),
    ]
    records = _records("items", items) + _records(over, shown)
    contaminated = any(board.is_contaminated for board in boards)
    return Document(json, records, tables, notes, subset, contaminated)


def _overalls(units: Sequence[Sequence[Pair]], view: str) -> list[tuple[float, float]]:
    """Return both judges' mean Overall for each unit that has videos in `view`.

    A unit holds the pairs of one model, or a single pair.
    """

    def mean(pairs: Sequence[Pair], side: int) -> float:
        return fmean((pair[side].metrics or {})["overall"] for pair in pairs)

    seen = ([pair for pair in unit if view in ("pooled", pair[0].task.level)] for unit in units)
    return [(mean(pairs, 0), mean(pairs, 1)) for pairs in seen if pairs]


def _score_agreement(pairs: Sequence[tuple[float, float]], over_models: bool) -> Measures:
    measures: Measures = dict.fromkeys(SCORE_COLUMNS) | {"count": len(pairs)}
    if pairs:
        first, second = zip(*pairs, strict=True)
        measures |= {"pearson": pearson(first, second), "spearman": spearman(first, second)}
        measures["mae"] = fmean(abs(a - b) for a, b in pairs)
        if over_models:
            places = list(zip(ranks(first), ranks(second), strict=True))
            measures["max_rank_shift"] = max(abs(a - b) for a, b in places)
            measures["top3_overlap"] = min(3, sum(max(both) <= 3 for both in places))
    return measures


def _item_agreement(pairs: Sequence[tuple[Answer, Answer]]) -> Measures:
    if not (verdicts := [(a.verdict, b.verdict) for a, b in pairs]):
        return dict.fromkeys(ITEM_COLUMNS) | {"count": 0}
    first, second = (100 * fmean(both[side] is Verdict.YES for both in verdicts) for side in (0, 1))
    return {
        "count": len(verdicts),
        "agreement": 100 * fmean(a is b for a, b in verdicts),
        "kappa": cohens_kappa(verdicts),
        "first_yes": first,
        "second_yes": second,
        "leniency": first - second,
    }


def _table(
    title: str, rows: Mapping[str, Measures], columns: Mapping[str, tuple[str, str]]
) -> Table:
    cells: list[list[Cell]] = [
        [
            VIEW_TITLES.get(name, name),
            *(Number(row[key], style=s) for key, (_, s) in columns.items()),
        ]
        for name, row in rows.items()
    ]
    return Table(title, ["", *(heading for heading, _ in columns.values())], cells)


def _records(over: str, rows: Mapping[str, Measures]) -> list[Record]:
    return [{"over": over, "group": name, **measures} for name, measures in rows.items()]
