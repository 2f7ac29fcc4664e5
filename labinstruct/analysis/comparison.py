"""A paired comparison of two models, or two rounds, on the same tasks."""

from dataclasses import dataclass, replace
from functools import cached_property

from labinstruct.analysis.seeds import paired_seeds
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import COMPARE, shared_tasks
from labinstruct.eval.samples import Metrics
from labinstruct.eval.summary import VIEWS, Summary, in_view
from labinstruct.reward.scoring import METRICS

ONE_MEASURE = (
    "Use one data folder and one judge: `eval --videos` judges existing videos again, and `agree` "
    "compares two judges."
)


def paired(first: EvalResult, second: EvalResult) -> "Comparison | None":
    """Return None where `compare` would refuse."""
    try:
        return Comparison(first, second)
    except InputError:
        return None


@dataclass(frozen=True)
class Comparison:
    """Each difference is the second score minus the first, on tasks judged on both sides."""

    first: EvalResult
    second: EvalResult

    def __post_init__(self) -> None:
        results = (self.first, self.second)
        COMPARE.require_alike([(each.name, each.spec) for each in results], ONE_MEASURE)
        judged = {name: side.judged for name, side in self.judged_in_both.items()}
        remedy = "Evaluate both on the same tasks, and run `eval` again for the unjudged videos."
        shared_tasks(judged, min(len(each.asked_tasks) for each in results), remedy)

    @cached_property
    def tasks(self) -> list[Task]:
        ids = {task.id for task in self.second.asked_tasks}
        return [task for task in self.first.asked_tasks if task.id in ids]

    @cached_property
    def sides(self) -> dict[str, EvalResult]:
        """Each result, by its name, on the tasks that both have."""
        ids = {task.id for task in self.tasks}
        return {side.name: side.of_tasks(ids) for side in (self.first, self.second)}

    @cached_property
    def judged_in_both(self) -> dict[str, EvalResult]:
        """Each side without the videos that a side or a seed lacks. Its means are no scores."""
        every = [seed for side in self.sides.values() for seed in side.each_seed]
        unjudged = {name for result in every for name in result.unjudged}
        shared = set.intersection(
            *({s.task.id for s in result.samples if s.name not in unjudged} for result in every)
        )

        def narrowed(result: EvalResult) -> EvalResult:
            judged = [sample for sample in result.samples if sample.name not in unjudged]
            return replace(result, samples=judged).of_tasks(shared)

        return {
            name: EvalResult.pooled([narrowed(seed) for seed in side.each_seed])
            for name, side in self.sides.items()
        }

    @cached_property
    def differences(self) -> dict[str, Metrics]:
        before, after = (self.judged_in_both[s.name].judged for s in (self.first, self.second))
        return {t.id: _minus(after[t.id], before[t.id]) for t in self.tasks if t.id in before}

    @cached_property
    def by_seed(self) -> dict[int, "Comparison"]:
        """If both sides have the same seeds, the comparison within each, on the same videos."""
        if not (seeds := paired_seeds(self.first, self.second)):
            return {}
        named = self.judged_in_both.items()
        sides = [[replace(seed, name=name) for seed in side.seeds] for name, side in named]
        return dict(zip(seeds, map(Comparison, *sides), strict=True))

    @cached_property
    def views(self) -> dict[str, Summary]:
        seeds = [[seed.judged for seed in side.each_seed] for side in self.judged_in_both.values()]
        if self.by_seed:  # the luck that a seed brings to both sides is no noise of the difference
            seeds = [[pair.differences for pair in self.by_seed.values()]]
        bounds = {}
        for task in self.tasks:
            before, after = self.first.bounds[task.id], self.second.bounds[task.id]
            bounds[task.id] = _minus(after[0], before[1]), _minus(after[1], before[0])
        return {
            view: Summary.of(
                in_view(self.tasks, view), self.differences, bounds, seeds, are_differences=True
            )
            for view in VIEWS
        }

    def outcomes(self, view: str = "pooled") -> dict[str, list[str]]:
        """List the tasks that the second won, lost and tied on Overall, largest margin first."""
        ids = [task.id for task in in_view(self.tasks, view) if task.id in self.differences]
        margin = {id_: self.differences[id_]["overall"] for id_ in ids}
        ids.sort(key=lambda id_: -abs(margin[id_]))
        return {
            "won": [id_ for id_ in ids if margin[id_] > 0],
            "lost": [id_ for id_ in ids if margin[id_] < 0],
            "tied": [id_ for id_ in ids if margin[id_] == 0],
        }


def _minus(after: Metrics, before: Metrics) -> Metrics:
    # Rounded, because equal scores may have been summed in different orders.
    return {name: round(after[name] - before[name], 9) for name in METRICS}
