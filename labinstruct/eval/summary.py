"""The nine metrics of a group of tasks: their means, confidence intervals and bounds.

A mean over fewer tasks is not the score, because a judge may fail on just the worst videos. The
bounds are the score with every unjudged video at 0, and at 100.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self, TypeAlias, TypeVar

from labinstruct.data.groups import source_of
from labinstruct.data.task import Task
from labinstruct.eval.intervals import Interval, mean_intervals, score_intervals
from labinstruct.eval.rules import are_enough
from labinstruct.eval.samples import Metrics
from labinstruct.reward.scoring import METRICS

VIEWS = ("L1", "L2", "pooled")
"""A view is a group of tasks that gets its own scores: one level, or all tasks pooled."""

MAX_POINTS_OPEN = 1
"""A mean stands alone only if its bounds lie this near to each other."""

T = TypeVar("T")
ByTask: TypeAlias = Mapping[str, Metrics]
Bounds: TypeAlias = tuple[Metrics, Metrics]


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


def bounds_of(judged: Metrics | None, share: float = 1) -> Bounds:
    """Return a task's bounds, given the mean of the `share` of its videos that are judged."""
    if judged is None:
        judged, share = dict.fromkeys(METRICS, 0), 0
    low = {name: share * value for name, value in judged.items()}
    return low, {name: value + 100 * (1 - share) for name, value in low.items()}


def mean_bounds(each: Sequence[Bounds]) -> Bounds:
    return mean_metrics([low for low, _ in each]) or {}, mean_metrics([h for _, h in each]) or {}


@dataclass(frozen=True)
class Number:
    """A value with its confidence interval, or else the bounds within which it lies."""

    value: float | None
    interval: Interval | None = None
    style: str = ".1f"
    bounds: Interval | None = None
    is_difference: bool = False

    @property
    def text(self) -> str:
        if self.value is not None:
            return self._formatted(self.value)
        return " to ".join(map(self._formatted, self.bounds)) if self.bounds else "n/a"

    @property
    def interval_text(self) -> str:
        return f"[{', '.join(map(self._formatted, self.interval))}]" if self.interval else ""

    @property
    def is_beyond_noise(self) -> bool:
        """For a difference: whether its interval excludes 0."""
        low, high = (round(end, 9) for end in self.interval or (0, 0))
        return not low <= 0 <= high

    def __str__(self) -> str:
        return f"{self.text} {self.interval_text}".strip()

    def _formatted(self, value: float) -> str:
        # Round and add 0.0, so that a floating-point error is not shown as "-0.0".
        return format(round(value, 9) + 0.0, self.style)


@dataclass(frozen=True)
class Summary:
    judged: int
    total: int
    mean: Metrics | None
    """Over the judged tasks. Tables show `metrics` or `number`, and never this."""
    intervals: dict[str, Interval] | None = None
    bounds: dict[str, Interval] = field(default_factory=dict)
    are_differences: bool = False
    was_asked: bool = True
    """False for a level that was left out, as by `judge --level`."""

    @classmethod
    def of(
        cls,
        tasks: Sequence[Task],
        metrics: ByTask,
        bounds: Mapping[str, Bounds],
        seeds: Sequence[Sequence[ByTask]] = (),
        are_differences: bool = False,
    ) -> Self:
        """`metrics` has the judged tasks, and `bounds` has all.

        `seeds` has the metrics of each seed, for each method that `metrics` is a mean over.
        """
        judged = [task for task in tasks if task.id in metrics]

        def rows(by_task: ByTask) -> list[list[float]]:
            each = (by_task.get(task.id) or metrics[task.id] for task in judged)
            return [[own[name] for name in METRICS] for own in each]

        estimate = mean_intervals if are_differences else score_intervals
        sides = [list(map(rows, side)) for side in seeds if len(side) > 1]
        intervals = estimate(rows(metrics), list(map(source_of, judged)), sides)
        low, high = mean_bounds([bounds[task.id] for task in tasks])
        return cls(
            judged=len(judged),
            total=len(tasks),
            mean=mean_metrics([metrics[task.id] for task in judged]),
            intervals=dict(zip(METRICS, intervals, strict=True)) if intervals else None,
            bounds={name: (low[name], high[name]) for name in low},
            are_differences=are_differences,
        )

    @property
    def is_settled(self) -> bool:
        """Whether the unjudged videos could hardly change it."""
        low, high = self.bounds.get("overall", (0, 0))
        return round(high - low, 9) <= MAX_POINTS_OPEN

    @property
    def metrics(self) -> Metrics | None:
        """The mean, if it may stand alone. A paired difference needs only enough tasks."""
        stands = are_enough(self.judged, self.total) if self.are_differences else self.is_settled
        return self.mean if stands else None

    @property
    def coverage(self) -> dict[str, int]:
        return {"judged": self.judged, "total": self.total}

    @property
    def coverage_text(self) -> str:
        return f"{self.judged}/{self.total}"

    def number(self, metric: str = "overall", style: str = ".1f") -> Number:
        if not self.metrics:
            return Number(None, None, style, self.bounds.get(metric), self.are_differences)
        interval = (self.intervals or {}).get(metric)
        return Number(self.metrics.get(metric), interval, style, None, self.are_differences)

    def to_json(self) -> dict[str, Any]:
        return {
            "coverage": self.coverage,
            "figures": self.mean,
            "intervals": self.intervals,
            "bounds": self.bounds.get("overall"),
        }


def shown_summaries(views: Mapping[str, Summary]) -> dict[str, Summary]:
    """Apply `shown_views`, and also leave out a level that has no tasks."""
    shown = shown_views(views, lambda summary: summary.total and summary.was_asked)
    return {view: summary for view, summary in shown.items() if summary.total and summary.was_asked}


def views_to_json(views: Mapping[str, Summary], every_mean: bool = False) -> dict[str, Any]:
    """A mean that may not stand alone is null, unless `every_mean` is set."""
    given = {view: each for view, each in views.items() if every_mean or each.metrics}
    return {
        "coverage": views["pooled"].coverage,
        **{view: given[view].mean if view in given else None for view in views},
        "bounds": {view: summary.bounds.get("overall") for view, summary in views.items()},
        "intervals": {view: given[view].intervals if view in given else None for view in views},
        "coverage_by_level": {view: views[view].coverage for view in ("L1", "L2")},
    }
