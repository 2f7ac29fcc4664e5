"""Rank models and group them into tiers, by the paper's method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, pairwise
from math import inf
from statistics import fmean
from typing import TypeAlias

from labinstruct.analysis.comparison import Comparison, can_be_paired
from labinstruct.analysis.published import Published, published_results
from labinstruct.analysis.statistics import ranks
from labinstruct.eval.protocol import HUMAN, VLM
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import VIEWS, Number, Summary, shown_summaries

TIERS = 3

Beats: TypeAlias = Callable[[int, int], bool]
"""Whether the row at the first index is better than that at the second, beyond noise."""


@dataclass(frozen=True)
class Row:
    result: EvalResult | Published
    mean_rank: float | None = None
    tier: str | None = None

    @property
    def shown(self) -> dict[str, Summary]:
        return shown_summaries(self.result.views)

    def overall(self, view: str) -> Number:
        """A result of one level has no pooled Overall, to show or to be ranked by."""
        return self.shown[view].number() if view in self.shown else Number(None)


def ranking(results: Sequence[EvalResult]) -> list[Row]:
    """Return the results with their ranks and tiers, the best first."""
    views = shared_views(results)
    rows = _ranked(results, [[result.views[view] for result in results] for view in views])
    if views and len(rows) >= TIERS and all(r.views[views[-1]].intervals for r in results):
        rows = _in_tiers(rows, _beats(results, views[-1]))
    return sorted(rows, key=_place)


def beside_published(results: Sequence[EvalResult], judge: str) -> list[Row]:
    """The results come first and get no rank, because their judge or tasks may differ."""
    views = [[p.views[view] for p in published_results(j)] for j in (VLM, HUMAN) for view in VIEWS]
    # The paper gives no scores by task, so nothing is known about their noise.
    published = _in_tiers(_ranked(published_results(judge), views), lambda above, below: True)
    return [*sorted(map(Row, results), key=_place), *sorted(published, key=_place)]


def shared_views(results: Sequence[EvalResult]) -> list[str]:
    """Return the views in which every result has an Overall. The ranks use only these."""
    return [v for v in VIEWS if all(Row(r).overall(v).value is not None for r in results)]


def tiers(mean_ranks: Sequence[float], beats: Beats) -> list[str]:
    """Return each model's tier. The sorted mean ranks are split at their two largest gaps.

    A gap counts only if every model above it beats every model below it.
    """

    def separates(last_above: float) -> bool:
        above = [row for row, rank in enumerate(mean_ranks) if rank <= last_above]
        below = [row for row, rank in enumerate(mean_ranks) if rank > last_above]
        return all(beats(better, worse) for better in above for worse in below)

    gaps = sorted(pairwise(sorted(set(mean_ranks))), key=lambda gap: round(gap[0] - gap[1], 9))
    cuts = list(islice(filter(separates, (start for start, _ in gaps)), TIERS - 1))
    return [f"T{sum(rank > cut for cut in cuts)}" for rank in mean_ranks]


def _ranked(
    results: Sequence[EvalResult | Published], views: Sequence[Sequence[Summary]]
) -> list[Row]:
    places = [ranks([s.metrics["overall"] for s in view if s.metrics]) for view in views]
    return [
        Row(result, fmean(view[index] for view in places) if places else None)
        for index, result in enumerate(results)
    ]


def _in_tiers(rows: Sequence[Row], beats: Beats) -> list[Row]:
    named = tiers([row.mean_rank or 0 for row in rows], beats)
    return [replace(row, tier=tier) for row, tier in zip(rows, named, strict=True)]


def _beats(results: Sequence[EvalResult], view: str) -> Beats:
    @cache
    def beats(above: int, below: int) -> bool:
        pair = results[below], results[above]
        interval = can_be_paired(*pair) and Comparison(*pair).views[view].number().interval
        return bool(interval and interval[0] > 0)

    return beats


def _place(row: Row) -> list[float]:
    """Sort by mean rank, by pooled Overall, and by each level's. A missing score comes last."""
    overalls = (row.overall(view).value for view in ("pooled", "L1", "L2"))
    return [row.mean_rank or 0, *(inf if overall is None else -overall for overall in overalls)]
