"""A paired comparison of two models, or two rounds, on the same tasks."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import COMPARE, OTHER_SETTINGS
from labinstruct.eval.samples import Metrics
from labinstruct.eval.summary import VIEWS, Summary, in_view
from labinstruct.reward.scoring import METRICS

SAME_DATA = "Evaluate both on one data folder."


def shared_tasks(first: EvalResult, second: EvalResult) -> list[Task]:
    """Return the tasks that both results have.

    Two data folders can use one id for different tasks. Such tasks are refused, never paired.
    """
    COMPARE.require_alike([(first.name, first.spec), (second.name, second.spec)], SAME_DATA)
    shared = [task for task in first.tasks if task.id in second.spec.tasks]
    if not any(t.id in first.judged and t.id in second.judged for t in shared):
        raise InputError(f"No task was judged in both {first.name} and {second.name}. {SAME_DATA}")
    return shared


def can_be_paired(first: EvalResult, second: EvalResult) -> bool:
    with suppress(InputError):
        return bool(shared_tasks(first, second))
    return False


def unlike_settings(first: EvalResult, second: EvalResult) -> list[str]:
    """Different models are expected to differ, so only results of one base model are compared."""
    if first.system.get("revision", "") != second.system.get("revision"):
        return []
    unlike = {each.field for each in OTHER_SETTINGS.broken_by(first.spec, second.spec)}
    return [name for name in OTHER_SETTINGS.equal if name in unlike]


@dataclass(frozen=True)
class Comparison:
    """Each difference is the second score minus the first, on tasks judged on both sides."""

    first: EvalResult
    second: EvalResult

    @cached_property
    def tasks(self) -> list[Task]:
        return shared_tasks(self.first, self.second)

    @cached_property
    def sides(self) -> dict[str, EvalResult]:
        """Each result, by its name, without the videos that a side or a seed lacks."""
        every = [*self.first.each_seed, *self.second.each_seed]
        unjudged = {name for result in every for name in result.unjudged}
        shared = set.intersection(
            *({s.task.id for s in result.samples if s.name not in unjudged} for result in every)
        )

        def narrowed(result: EvalResult) -> EvalResult:
            return replace(
                result,
                tasks=[task for task in result.tasks if task.id in shared],
                samples=[
                    s for s in result.samples if s.task.id in shared and s.name not in unjudged
                ],
            )

        return {
            side.name: EvalResult.pooled([narrowed(seed) for seed in side.each_seed])
            for side in (self.first, self.second)
        }

    @cached_property
    def differences(self) -> dict[str, Metrics]:
        before, after = (self.sides[side.name].judged for side in (self.first, self.second))
        return {
            # Rounded, because equal scores may have been summed in different orders.
            task.id: {
                name: round(after[task.id][name] - before[task.id][name], 9) for name in METRICS
            }
            for task in self.tasks
            if task.id in before
        }

    @cached_property
    def views(self) -> dict[str, Summary]:
        seeds = [[seed.judged for seed in side.each_seed] for side in self.sides.values()]
        return {
            view: Summary.of(
                in_view(self.tasks, view), self.differences, seeds, are_differences=True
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
