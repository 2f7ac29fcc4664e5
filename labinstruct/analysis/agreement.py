"""How well two judges agree, on single checklist items and on Overall scores."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypeAlias

from labinstruct.analysis.pairing import Pair
from labinstruct.analysis.published import published_results
from labinstruct.analysis.statistics import cohens_kappa, pearson, ranks, spearman
from labinstruct.data.task import Dimension
from labinstruct.eval.protocol import HUMAN, VLM
from labinstruct.eval.summary import VIEWS
from labinstruct.reward.verdicts import Answer, Verdict

MIN_MODELS = 3
"""With this many models, scores are correlated over models. With fewer, over videos."""
SCORE_MEASURES = ("count", "pearson", "spearman", "mae", "max_rank_shift", "top3_overlap")
ITEM_MEASURES = ("count", "agreement", "kappa", "first_yes", "second_yes", "leniency")

Measures: TypeAlias = dict[str, float | None]


def of_published_scores() -> dict[str, Measures]:
    """Compare the paper's VLM judge with its human raters, in each view."""

    def overalls(view: str) -> list[tuple[float, float]]:
        sides = (
            [p.views[view].number().value or 0 for p in published_results(j)] for j in (VLM, HUMAN)
        )
        return list(zip(*sides, strict=True))

    return {view: _score_agreement(overalls(view), over_models=True) for view in VIEWS}


def of_scores(by_model: Sequence[Sequence[Pair]]) -> tuple[str, dict[str, Measures]]:
    """Return what the scores are correlated over, and the agreement in each view."""
    over_models = len(by_model) >= MIN_MODELS
    units = by_model if over_models else [[pair] for pairs in by_model for pair in pairs]
    views = {view: _score_agreement(_overalls(units, view), over_models) for view in VIEWS}
    return "models" if over_models else "videos", views


def of_items(videos: Sequence[Pair]) -> dict[str, Measures]:
    """Return the agreement on all items, and on those of each dimension."""
    answers = [both for a, b in videos for both in zip(a.answers, b.answers, strict=True)]
    return {"All": _item_agreement(answers)} | {
        dimension.value: _item_agreement(
            [both for both in answers if both[0].item.dimension is dimension]
        )
        for dimension in Dimension
    }


def _overalls(units: Sequence[Sequence[Pair]], view: str) -> list[tuple[float, float]]:
    """Return both judges' mean Overall for each unit that has videos in `view`.

    A unit holds the pairs of one model, or a single pair.
    """

    def mean(pairs: Sequence[Pair], side: int) -> float:
        return fmean((pair[side].metrics or {})["overall"] for pair in pairs)

    seen = ([pair for pair in unit if view in ("pooled", pair[0].task.level)] for unit in units)
    return [(mean(pairs, 0), mean(pairs, 1)) for pairs in seen if pairs]


def _score_agreement(pairs: Sequence[tuple[float, float]], over_models: bool) -> Measures:
    measures: Measures = dict.fromkeys(SCORE_MEASURES) | {"count": len(pairs)}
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
        return dict.fromkeys(ITEM_MEASURES) | {"count": 0}
    first, second = (100 * fmean(both[side] is Verdict.YES for both in verdicts) for side in (0, 1))
    return {
        "count": len(verdicts),
        "agreement": 100 * fmean(a is b for a, b in verdicts),
        "kappa": cohens_kappa(verdicts),
        "first_yes": first,
        "second_yes": second,
        "leniency": first - second,
    }
