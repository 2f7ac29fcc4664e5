"""Estimate the score that people would give all videos, from a judge and a rated sample."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from labinstruct.analysis.pairing import PairedModel
from labinstruct.analysis.statistics import prediction_powered
from labinstruct.eval.summary import VIEWS

MAX_LEVEL_IMBALANCE = 3
"""How far a level's count in the sample may be from its expected count, in standard deviations."""


def estimates(model: PairedModel) -> dict[str, dict[str, Any]]:
    """The first side is the judge's, and the second the people's. Each view has an estimate."""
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
            "judge": model.first.views[view].number().value,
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
