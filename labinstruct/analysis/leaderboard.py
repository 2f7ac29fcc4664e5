"""Rank models and group them into tiers, by the paper's method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, islice, pairwise
from math import inf
from statistics import fmean
from typing import TypeAlias

from labinstruct.analysis.comparison import ONE_MEASURE, paired
from labinstruct.analysis.published import Published, published_results
from labinstruct.analysis.statistics import ranks
from labinstruct.data.task import Level
from labinstruct.eval.protocol import HUMAN, VLM
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import COMPARE, RANK
from labinstruct.eval.summary import VIEWS, Number, Summary, in_view, shown_summaries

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
    require_rankable(results)
    views = shared_views(results)
    rows = _ranked(results, [[result.views[view] for result in results] for view in views])
    are_ranked = all(row.mean_rank for row in rows)
    if are_ranked and len(rows) >= TIERS and all(r.views[views[-1]].intervals for r in results):
        rows = _in_tiers(rows, _beats(results, views[-1]))
    return sorted(rows, key=_place if are_ranked else _by_overall)


def require_rankable(results: Sequence[EvalResult]) -> None:
    COMPARE.require_alike([(result.name, result.spec) for result in results], ONE_MEASURE)
    for level in Level:
        narrowed = (
            r.of_tasks({task.id for task in in_view(r.asked_tasks, level)}) for r in results
        )
        remedy = "Evaluate them on the same tasks. `compare` uses the tasks that two results share."
        RANK.require_alike([(each.name, each.spec) for each in narrowed if each.tasks], remedy)


def beside_published(results: Sequence[EvalResult], judge: str) -> list[Row]:
    """The results come first and get no rank, because the paper's ranks also use people's."""
    views = [[p.views[view] for p in published_results(j)] for j in (VLM, HUMAN) for view in VIEWS]
    # The paper gives no scores by task, so nothing is known about their noise.
    published = _in_tiers(_ranked(published_results(judge), views), lambda above, below: True)
    return [*sorted(map(Row, results), key=_by_overall), *sorted(published, key=_place)]


def shared_views(results: Sequence[EvalResult]) -> list[str]:
    """Return the views in which every result has an Overall. The ranks use only these."""
    return [v for v in VIEWS if all(v in Row(r).shown for r in results)]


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
    places = [_places(view) for view in views]
    own = ([view[index] for view in places] for index in range(len(results)))
    return [
        Row(result, fmean(filter(None, each)) if each and all(each) else None)
        for result, each in zip(results, own, strict=True)
    ]


def _places(summaries: Sequence[Summary]) -> list[float | None]:
    """A score has a rank only if no verdict on an unjudged video, in any row, could change it."""
    bounds = [[round(end, 9) for end in each.bounds["overall"]] for each in summaries]
    places: list[float | None] = [*ranks([low for low, _ in bounds])]
    for (one, (low, high)), (other, (start, end)) in combinations(enumerate(bounds), 2):
        if low <= end and start <= high and (low < high or start < end):
            places[one] = places[other] = None
    return places


def _in_tiers(rows: Sequence[Row], beats: Beats) -> list[Row]:
    named = tiers([row.mean_rank or 0 for row in rows], beats)
    return [replace(row, tier=tier) for row, tier in zip(rows, named, strict=True)]


def _beats(results: Sequence[EvalResult], view: str) -> Beats:
    @cache
    def beats(above: int, below: int) -> bool:
        pair = paired(results[below], results[above])
        interval = pair and pair.views[view].number().interval
        return bool(interval and interval[0] > 0)

    return beats


def _place(row: Row) -> list[float]:
    return [row.mean_rank or 0, *_by_overall(row)]


def _by_overall(row: Row) -> list[float]:
    """Sort by the lower bound of pooled Overall, and then by each level's."""
    shown = row.shown
    return [-shown[v].bounds["overall"][0] if v in shown else inf for v in ("pooled", "L1", "L2")]
