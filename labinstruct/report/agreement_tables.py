"""The tables of `agree` and `calibrate`: a judge against another judge, or against people."""

from collections.abc import Mapping, Sequence
from typing import Any

from labinstruct.analysis.agreement import Measures, of_items, of_published_scores, of_scores
from labinstruct.analysis.calibration import estimates
from labinstruct.analysis.pairing import PairedModel, pair_results
from labinstruct.analysis.published import CREDIT
from labinstruct.analysis.statistics import MIN_RATED
from labinstruct.caveats import CONTAMINATED, texts
from labinstruct.data.coverage import describe_coverage, is_whole_benchmark
from labinstruct.data.task import Dimension
from labinstruct.eval.protocol import VLM
from labinstruct.eval.ratings_file import HUMAN
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import Number, shown_views
from labinstruct.report.document import (
    VIEW_TITLES,
    Cell,
    Document,
    Record,
    Table,
    labelled,
    marks_of,
)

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
CALIBRATION_NOTES = (
    "Brackets show 95 % confidence intervals for the score that these raters would give all "
    f"judged videos. An estimate needs {MIN_RATED} rated videos. The pooled estimate also needs "
    "both levels in about the same proportion as in the whole set.",
    "The estimates take the rated videos to be a random sample, as `rate` draws them.",
)


def published_agreement_document() -> Document:
    views = of_published_scores()
    title = f"Published: {VLM} against human raters, on the Overall of each model"
    json = {**views, "over": "models", "notes": [CREDIT]}
    tables = [_table(title, views, SCORE_COLUMNS)]
    return Document(json, _records("models", views), tables, [CREDIT])


def agreement_document(first: Sequence[EvalResult], second: Sequence[EvalResult]) -> Document:
    """Compare two judges. Each side holds one judge's verdicts on one or more models."""
    pairing, results = pair_results(first, second), [*first, *second]
    models = [model for model in pairing.models if model.videos]
    videos = [pair for model in models for pair in model.videos]
    over, views = of_scores([model.videos for model in models])
    items = of_items(videos)

    tasks = list({a.task.id: a.task for a, _ in videos}.values())
    coverage = {
        "judged": sum(len({a.name for a, _ in model.videos}) for model in models),
        "total": sum(len({s.name for s in m.first.samples}) for m in pairing.models),
    }
    judges = [
        "; ".join(dict.fromkeys(str(j) for r in side for j in r.judges)) for side in (first, second)
    ]
    subset = not is_whole_benchmark(tasks)
    notes = [
        *texts(caveat for result in results for caveat in result.judge_caveats),
        *([describe_coverage(tasks)] if subset else []),
        f"Videos judged by both: {coverage['judged']} of {coverage['total']}.",
        f"Models: {', '.join(map(_label_of, models))}.",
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
    return Document(json, records, tables, notes, marks_of(results, tasks))


def calibration_document(judged: Sequence[EvalResult], rated: Sequence[EvalResult]) -> Document:
    pairing = pair_results(judged, rated)
    pairs = [(model.first, model.second) for model in pairing.models]
    models = {model.first.name: estimates(model) for model in pairing.models}
    notes = [note for first, _ in pairs for note in first.notes]
    if any(second.is_contaminated for _, second in pairs):
        notes.append(CONTAMINATED.text)
    if any(judge != HUMAN for _, second in pairs for judge in second.judges):
        notes.append("These ratings come from a judge model, so 'People' means that judge.")
    notes = [*dict.fromkeys(notes), *pairing.notes, *CALIBRATION_NOTES]
    shown = {name: shown_views(v, lambda found: found["judged"]) for name, v in models.items()}
    records: list[Record] = [
        {"model": name, "level": view}
        | {key: value for key, value in found.items() if key != "interval"}
        | dict(zip(("low", "high"), found["interval"] or (None, None), strict=True))
        for name, views in shown.items()
        for view, found in views.items()
    ]
    tables = [_estimates_table(model, shown[model.first.name]) for model in pairing.models]
    marks = marks_of([result for pair in pairs for result in pair], pairs[0][0].tasks)
    return Document({"models": models, "notes": notes}, records, tables, notes, marks)


def _label_of(model: PairedModel) -> str:
    """Either side can carry a label: a study keeps it even if the verdicts' folder has none."""
    return labelled(model.first.name, [*dict.fromkeys(model.first.labels + model.second.labels)])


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


def _estimates_table(model: PairedModel, views: dict[str, dict[str, Any]]) -> Table:
    columns = views.values()
    rows: list[list[Cell]] = [
        ["Judge, on all videos", *(model.first.views[view].number() for view in views)],
        ["People, on the rated sample", *(Number(found["rated_sample"]) for found in columns)],
        [
            "People, estimated for all judged videos",
            *(Number(f["estimate"], f["interval"]) for f in columns),
        ],
        ["Videos rated", *(f"{found['rated']}/{found['judged']}" for found in columns)],
    ]
    return Table(
        f"Overall of {_label_of(model)}", ["", *(VIEW_TITLES[view] for view in views)], rows
    )
