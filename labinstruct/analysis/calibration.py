"""Estimate the score that people would give all videos, from a judge and a rated sample."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from labinstruct.analysis.pairing import PairedModel, pair_results
from labinstruct.analysis.statistics import MIN_RATED, prediction_powered
from labinstruct.caveats import CONTAMINATED
from labinstruct.eval.ratings_file import HUMAN
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import VIEW_TITLES, VIEWS, shown_views
from labinstruct.report.document import Cell, Document, Number, Record, Table

MAX_LEVEL_IMBALANCE = 3
"""How far a level's count in the sample may be from its expected count, in standard deviations."""
NOTES = (
    "Brackets show 95 % confidence intervals for the score that these raters would give all "
    f"judged videos. An estimate needs {MIN_RATED} rated videos. The pooled estimate also needs "
    "both levels in about the same proportion as in the whole set.",
    "The estimates are valid only if the rated videos are a random sample, as `rate` draws them. "
    "Skipping a video because it is hard to rate biases the estimate.",
)


def calibration(judged: Sequence[EvalResult], rated: Sequence[EvalResult]) -> Document:
    pairing = pair_results(judged, rated)
    pairs = [(model.first, model.second) for model in pairing.models]
    models = {model.first.name: _estimates(model) for model in pairing.models}
    # Either side can carry the mark: a study keeps it even if the verdicts' folder has none.
    contaminated = any(entry.is_contaminated for pair in pairs for entry in pair)
    notes = [note for first, _ in pairs for note in first.notes]
    if contaminated:
        notes.append(CONTAMINATED.text)
    if any(judge != HUMAN for _, second in pairs for judge in second.judges):
        notes.append("These ratings come from a judge model, so 'People' means that judge.")
    notes = [*dict.fromkeys(notes), *pairing.notes, *NOTES]
    shown = {name: shown_views(v, lambda found: found["judged"]) for name, v in models.items()}
    records: list[Record] = [
        {"model": name, "level": view}
        | {key: value for key, value in found.items() if key != "interval"}
        | dict(zip(("low", "high"), found["interval"] or (None, None), strict=True))
        for name, views in shown.items()
        for view, found in views.items()
    ]
    tables = [_table(name, views) for name, views in shown.items()]
    subset = any(first.is_subset for first, _ in pairs)
    return Document(
        {"models": models, "notes": notes}, records, tables, notes, subset, contaminated
    )


def _estimates(model: PairedModel) -> dict[str, dict[str, Any]]:
    by_people = defaultdict(list)
    for _, rating in model.videos:
        by_people[rating.name].append((rating.metrics or {})["overall"])

    def estimate_for(view: str) -> dict[str, Any]:
        samples = (s for s in model.first.samples if view in ("pooled", s.task.level))
        judge = {s.name: s.metrics["overall"] for s in samples if s.metrics}
        human = {name: fmean(by_people[name]) for name in judge if name in by_people}
        estimate, interval = prediction_powered(
            list(human.values()), [judge[name] for name in human], list(judge.values())
        ) or (None, None)
        return {
            "judged": len(judge),
            "rated": len(human),
            "judge": fmean(judge.values()) if judge else None,
            "rated_sample": fmean(human.values()) if human else None,
            "estimate": estimate,
            "interval": interval,
        }

    views = {view: estimate_for(view) for view in VIEWS}
    if model.videos and _is_imbalanced(views["L1"], views["pooled"]):
        views["pooled"] |= {"estimate": None, "interval": None}
    return views


def _is_imbalanced(level: dict[str, Any], pooled: dict[str, Any]) -> bool:
    """Whether one level has far more of the sample than by chance, as after `rate --level`."""
    share = level["judged"] / pooled["judged"]
    expected = share * pooled["rated"]
    return bool(
        abs(level["rated"] - expected) > MAX_LEVEL_IMBALANCE * (expected * (1 - share)) ** 0.5
    )


def _table(name: str, views: dict[str, dict[str, Any]]) -> Table:
    columns = views.values()
    rows: list[list[Cell]] = [
        ["Judge, on all videos", *(Number(found["judge"]) for found in columns)],
        ["People, on the rated sample", *(Number(found["rated_sample"]) for found in columns)],
        [
            "People, estimated for all videos",
            *(Number(f["estimate"], f["interval"]) for f in columns),
        ],
        ["Videos rated", *(f"{found['rated']}/{found['judged']}" for found in columns)],
    ]
    return Table(f"Overall of {name}", ["", *(VIEW_TITLES[view] for view in views)], rows)
