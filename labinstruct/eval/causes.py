"""Why videos lost points: closed gates and missed critical items."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from labinstruct.data.task import Dimension, Importance
from labinstruct.reward.scoring import closes_gate, is_critical_miss, score
from labinstruct.reward.verdicts import Answer, Verdict

CAUSE_TITLES = {
    "scored_zero": "Scored 0",
    "scene_gate": "Scene gate closed",
    "safety_gate": "Safety gate closed",
    "critical_items": "Two or more critical items missed",
    "one_critical_item": "One critical item missed",
    "lesser_items": "Only non-critical items missed",
    "passed": "All items passed",
}


def causes_of(answers: Sequence[Answer]) -> list[str]:
    """Return the keys of CAUSE_TITLES that apply to one video. Several can apply."""
    metrics = score(answers)
    checks = {
        "scored_zero": metrics.overall == 0,
        "scene_gate": not metrics.scene_gate,
        "safety_gate": not metrics.safety_gate,
        "critical_items": metrics.completion == 0,
        "one_critical_item": 0 < metrics.completion < 1,
    }
    if causes := [cause for cause, applies in checks.items() if applies]:
        return causes
    passed = all(answer.verdict is Verdict.YES for answer in answers)
    return ["passed" if passed else "lesser_items"]


def effect_of(answer: Answer) -> str:
    """Say whether an answer closes a gate or is a critical miss. Return "" if it does neither."""
    effects = []
    if closes_gate(answer):
        effects.append("closes the gate")
    if is_critical_miss(answer):
        effects.append("critical miss")
    return ", ".join(effects)


@dataclass(frozen=True)
class ItemCounts:
    """Counts of the answers to checklist items of one dimension."""

    items: int
    no: int
    unjudgeable: int
    critical: int
    critical_missed: int

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> Self:
        verdicts = Counter(answer.verdict for answer in answers)
        return cls(
            items=len(answers),
            no=verdicts[Verdict.NO],
            unjudgeable=verdicts[Verdict.UNJUDGEABLE],
            critical=sum(answer.item.importance is Importance.CRITICAL for answer in answers),
            critical_missed=sum(map(is_critical_miss, answers)),
        )


@dataclass(frozen=True)
class Causes:
    """Counts of videos by cause, and of items by dimension, over all judged videos."""

    judged_videos: int
    videos: dict[str, int]
    dimensions: dict[str, ItemCounts]

    @classmethod
    def of(cls, videos: Sequence[Sequence[Answer]]) -> Self:
        counts = Counter(cause for answers in videos for cause in causes_of(answers))
        answers = [answer for video in videos for answer in video]
        return cls(
            judged_videos=len(videos),
            videos={cause: counts[cause] for cause in CAUSE_TITLES},
            dimensions={
                dimension.value: ItemCounts.of(
                    [a for a in answers if a.item.dimension is dimension]
                )
                for dimension in Dimension
            },
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
