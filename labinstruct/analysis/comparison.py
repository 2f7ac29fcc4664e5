"""A paired comparison of two models, or two rounds, on the same tasks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

from labinstruct.data.coverage import describe_coverage, is_whole_benchmark
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import COMPARE, OTHER_INSTRUCTIONS, OTHER_JUDGES, OTHER_SETTINGS
from labinstruct.eval.samples import Metrics
from labinstruct.eval.summary import (
    VIEW_TITLES,
    VIEWS,
    Summary,
    in_view,
    shown_summaries,
    views_to_json,
)
from labinstruct.report.document import Cell, Document, Number, Record, Table
from labinstruct.report.score_tables import (
    interval_note,
    judge_notes,
    metrics_table,
)
from labinstruct.reward.scoring import METRICS

SIGNED = "+.1f"
TASKS_SHOWN = 10
SAME_DATA = "Evaluate both on one data folder."


def shared_tasks(first: EvalResult, second: EvalResult) -> list[Task]:
    """Return the tasks that both entries have.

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


def difference_notes(results: Sequence[EvalResult]) -> list[str]:
    """Say in what the results differ, besides their models."""
    pairs = list(combinations(results, 2))
    settings: dict[str, str] = {}
    for first, second in pairs:
        if second.name not in settings and (keys := unlike_settings(first, second)):
            settings[second.name] = (
                f"{first.name} and {second.name} were generated with different settings "
                f"({', '.join(keys)}), which may cause a difference in the scores."
            )
    notes = list(settings.values())
    if tasks := {d.task for a, b in pairs for d in OTHER_INSTRUCTIONS.broken_by(a.spec, b.spec)}:
        notes.append(
            "The models were given different instructions, which may cause a difference in the "
            f"scores. Tasks affected: {len(tasks)}."
        )
    if any(OTHER_JUDGES.broken_by(a.spec, b.spec) for a, b in pairs):
        notes.append("The models had different judges, which may cause a difference in the scores.")
    return notes


def unlike_settings(first: EvalResult, second: EvalResult) -> list[str]:
    """Different models are expected to differ, so only results of one base model are compared."""
    if first.system.get("revision", "") != second.system.get("revision"):
        return []
    return [*dict.fromkeys(d.field for d in OTHER_SETTINGS.broken_by(first.spec, second.spec))]


def seeds_notes(results: Sequence[EvalResult]) -> list[str]:
    if not any(result.seeds for result in results):
        return []
    note = "The intervals include the spread between seeds"
    if all(result.seeds for result in results):
        return [f"{note}."]
    return [f"{note}, but not for a result of one seed."]


@dataclass(frozen=True)
class Comparison:
    """Each difference is the second score minus the first, on tasks judged on both sides."""

    first: EvalResult
    second: EvalResult

    @cached_property
    def tasks(self) -> list[Task]:
        return shared_tasks(self.first, self.second)

    @cached_property
    def boards(self) -> dict[str, EvalResult]:
        """Each side's results, by its name, without the videos that a side or a seed lacks."""
        sides = (self.first, self.second)
        every = [seed for side in sides for seed in side.each_seed]
        unjudged = {name for board in every for name in board.unjudged}
        shared = set.intersection(
            *({s.task.id for s in board.samples if s.name not in unjudged} for board in every)
        )

        def narrowed(board: EvalResult) -> EvalResult:
            return replace(
                board,
                tasks=[task for task in board.tasks if task.id in shared],
                samples=[
                    s for s in board.samples if s.task.id in shared and s.name not in unjudged
                ],
            )

        return {
            side.name: EvalResult.pooled([narrowed(seed) for seed in side.each_seed])
            for side in sides
        }

    @cached_property
    def differences(self) -> dict[str, Metrics]:
        before, after = (self.boards[side.name].judged for side in (self.first, self.second))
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
        seeds = [[seed.judged for seed in board.each_seed] for board in self.boards.values()]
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

    def differences_table(self) -> Table:
        title = f"{self.second.name} minus {self.first.name}, task by task"
        table = metrics_table(title, self.views, SIGNED)
        outcomes = map(self.outcomes, shown_summaries(self.views))
        counts = ("/".join(str(len(ids)) for ids in each.values()) for each in outcomes)
        return Table(title, table.header, [*table.rows, ["Won/lost/tied", *counts]])

    def overall_table(self) -> Table:
        """Show each side's Overall on the tasks judged on both sides, and the difference."""
        views = shown_summaries(self.views)
        rows: list[list[Cell]] = [
            [name, *(board.views[view].number() for view in views)]
            for name, board in self.boards.items()
        ]
        rows.append(["Difference", *(s.number(style=SIGNED) for s in views.values())])
        rows.append(["Tasks judged", *(s.coverage_text for s in views.values())])
        header = ["", *(VIEW_TITLES[view] for view in views)]
        return Table("Overall, on the tasks judged in both", header, rows)

    @property
    def notes(self) -> list[str]:
        boards = [self.first, self.second]
        notes = difference_notes(boards) + [note for board in boards for note in board.notes]
        if not is_whole_benchmark(self.tasks):
            notes.append(describe_coverage(self.tasks))
        if alone := len(boards[0].judged.keys() ^ boards[1].judged.keys()):
            notes.append(f"Tasks judged on one side only, and left out of both: {alone}.")
        notes += seeds_notes(boards)
        return [*dict.fromkeys(notes), *judge_notes(boards), interval_note(self.views.values())]

    def document(self) -> Document:
        names: Record = {"first": self.first.name, "second": self.second.name}
        outcomes = self.outcomes()
        json = names | views_to_json(self.views) | outcomes
        records = [
            names
            | {"level": view}
            | {outcome: len(ids) for outcome, ids in self.outcomes(view).items()}
            | summary.to_record()
            for view, summary in shown_summaries(self.views).items()
        ]
        tables = [self.overall_table(), self.differences_table()]
        tables += [self._margins(key, outcomes[key]) for key in ("won", "lost") if outcomes[key]]
        by_seed = {name: board.by_seed or None for name, board in self.boards.items()}
        json |= {"tasks": self.differences, "by_seed": by_seed, "notes": self.notes}
        subset = not is_whole_benchmark(self.tasks)
        contaminated = self.first.is_contaminated or self.second.is_contaminated
        return Document(json, records, tables, self.notes, subset, contaminated)

    def _margins(self, outcome: str, ids: list[str]) -> Table:
        rows: list[list[Cell]] = [
            [id_, *(Number(board.judged[id_]["overall"]) for board in self.boards.values())]
            for id_ in ids[:TASKS_SHOWN]
        ]
        title = (
            f"Tasks {outcome} by {self.second.name}: the {len(rows)} largest margins of {len(ids)}"
        )
        return Table(title, ["", *self.boards], rows)
