"""What the public functions `evaluate` and `train` return about an evaluation."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import Summary
from labinstruct.reward.scoring import Score


@dataclass(frozen=True)
class MeanScore(Score):
    """The nine metrics as means over the judged tasks, from 0 to 100."""

    bounds: tuple[float, float]
    """Overall with every unjudged video at 0, and at 100. Quote these if they differ."""
    intervals: dict[str, tuple[float, float]] | None
    """Each metric's 95 % interval. This is None with fewer than five source videos."""
    judged: int
    total: int


@dataclass(frozen=True)
class Scores:
    """The scores of one evaluation, as in its scores.json. A level with no judged task is None."""

    L1: MeanScore | None
    L2: MeanScore | None
    pooled: MeanScore | None
    tasks: dict[str, Score] = field(repr=False)
    """The metrics of each judged task, from 0 to 100, by its id."""
    unjudged: dict[str, str]
    """Why a video has no verdicts, by its name. Such a video is left out of the means."""
    labels: list[str]
    """The few words that tables put beside the result's name, such as "4 steps"."""
    notes: list[str]
    """The sentences that tables put below its scores."""
    contaminated: bool
    folder: Path
    best_of: "Scores | None" = None
    """The scores of each task's best video, if `best_of` was set."""

    @classmethod
    def of(cls, result: EvalResult, folder: Path) -> Self:
        return cls(
            **{view: _mean_score(summary) for view, summary in result.views.items()},
            tasks={task: Score(**metrics) for task, metrics in result.judged.items()},
            unjudged=result.unjudged,
            labels=result.labels,
            notes=result.notes,
            contaminated=result.is_contaminated,
            folder=folder,
            best_of=cls.of(result.best_of.chosen, folder) if result.best_of else None,
        )


def _mean_score(summary: Summary) -> MeanScore | None:
    if summary.mean is None:
        return None
    bounds = summary.bounds["overall"]
    return MeanScore(
        **summary.mean,
        bounds=bounds,
        intervals=summary.intervals,
        judged=summary.judged,
        total=summary.total,
    )
