"""The nine metrics of a group of tasks: their means, confidence intervals and coverage."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self, TypeAlias, TypeVar

from labinstruct.data.groups import source_of
from labinstruct.data.task import Task
from labinstruct.eval.intervals import Interval, mean_intervals, score_intervals
from labinstruct.eval.samples import Metrics
from labinstruct.reward.scoring import METRICS

VIEWS = ("L1", "L2", "pooled")
"""A view is a group of tasks that gets its own scores: one level, or all tasks pooled."""

T = TypeVar("T")
ByTask: TypeAlias = Mapping[str, Metrics]


def in_view(tasks: Iterable[Task], view: str) -> list[Task]:
    """The pooled view has all tasks, so its mean is not the mean of the two levels' means."""
    return [task for task in tasks if view in ("pooled", task.level)]


def shown_views(views: Mapping[str, T], has_scores: Callable[[T], object]) -> dict[str, T]:
    """Return the views to quote. The pooled view is among them only if both levels have scores.

    Otherwise the score of one level would pass for the benchmark's. JSON keeps all three views.
    """
    both_levels = has_scores(views["L1"]) and has_scores(views["L2"])
    return {view: views[view] for view in VIEWS if both_levels or view != "pooled"}


def mean_metrics(each: Sequence[Metrics]) -> Metrics | None:
    return {name: fmean(metrics[name] for metrics in each) for name in METRICS} if each else None


@dataclass(frozen=True)
class Number:
    """A value, and possibly its confidence interval."""

    value: float | None
    interval: Interval | None = None
    style: str = ".1f"

    @property
    def text(self) -> str:
        return "n/a" if self.value is None else self._formatted(self.value)

    @property
    def interval_text(self) -> str:
        return f"[{', '.join(map(self._formatted, self.interval))}]" if self.interval else ""

    def __str__(self) -> str:
        return f"{self.text} {self.interval_text}".strip()

    def _formatted(self, value: float) -> str:
        # Round and add 0.0, so that a floating-point error is not shown as "-0.0".
        return format(round(value, 9) + 0.0, self.style)


@dataclass(frozen=True)
class Summary:
    judged: int
    total: int
    metrics: Metrics | None
    intervals: dict[str, Interval] | None = None

    @classmethod
    def of(
        cls,
        tasks: Sequence[Task],
        metrics: ByTask,
        seeds: Sequence[Sequence[ByTask]] = (),
        are_differences: bool = False,
    ) -> Self:
        """Tasks that are not in `metrics` are left out of the means, and lower the coverage.

        `seeds` has the metrics of each seed, for each method that `metrics` is a mean over.
        """
        judged = [task for task in tasks if task.id in metrics]

        def rows(by_task: ByTask) -> list[list[float]]:
            return [[by_task[task.id][name] for name in METRICS] for task in judged]

        estimate = mean_intervals if are_differences else score_intervals
        sides = [list(map(rows, side)) for side in seeds if len(side) > 1]
        intervals = estimate(rows(metrics), list(map(source_of, judged)), sides)
        return cls(
            judged=len(judged),
            total=len(tasks),
            metrics=mean_metrics([metrics[task.id] for task in judged]),
            intervals=dict(zip(METRICS, intervals, strict=True)) if intervals else None,
        )

    @property
    def coverage(self) -> dict[str, int]:
        return {"judged": self.judged, "total": self.total}

    @property
    def coverage_text(self) -> str:
        return f"{self.judged}/{self.total}"

    def number(self, metric: str = "overall", style: str = ".1f") -> Number:
        return Number((self.metrics or {}).get(metric), (self.intervals or {}).get(metric), style)

    def to_json(self) -> dict[str, Any]:
        return {"coverage": self.coverage, "figures": self.metrics, "intervals": self.intervals}


def shown_summaries(views: Mapping[str, Summary]) -> dict[str, Summary]:
    """Apply `shown_views`, and also leave out a level that has no tasks."""
    shown = shown_views(views, lambda summary: summary.judged)
    return {view: summary for view, summary in shown.items() if summary.total}


def views_to_json(views: Mapping[str, Summary]) -> dict[str, Any]:
    return {
        "coverage": views["pooled"].coverage,
        **{view: summary.metrics for view, summary in views.items()},
        "intervals": {view: summary.intervals for view, summary in views.items()},
        "coverage_by_level": {view: views[view].coverage for view in ("L1", "L2")},
    }
