"""The scores of a method, as the mean over its seeds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from labinstruct.data.task import Task
from labinstruct.eval.samples import Metrics
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.eval.summary import VIEWS, ByTask, Summary, in_view, mean_metrics

ENOUGH_SEEDS = 3


@dataclass(frozen=True)
class PooledBoard(Scoreboard):
    """Its samples are those of all seeds. Make one with `pooled`."""

    seeds: Mapping[str, Scoreboard] = field(default_factory=dict)

    @cached_property
    def judged(self) -> dict[str, Metrics]:
        """A task counts only if every seed has it, so that the seeds have equal weight."""
        by_seed = [seed.judged for seed in self.seeds.values()]
        shared = [id_ for id_ in by_seed[0] if all(id_ in judged for judged in by_seed)]
        return {id_: mean_metrics([judged[id_] for judged in by_seed]) or {} for id_ in shared}

    @property
    def unjudged(self) -> dict[str, str]:
        seeds = self.seeds.items()
        return {f"{name}, {video}": why for name, b in seeds for video, why in b.unjudged.items()}

    @property
    def samples_per_task(self) -> int:
        return max(seed.samples_per_task for seed in self.seeds.values())

    def summary(self, tasks: Sequence[Task]) -> Summary:
        return Summary.of(tasks, self.judged, [seed_metrics(self)])

    @cached_property
    def by_seed(self) -> dict[str, dict[str, Metrics | None]]:
        """Each seed's metrics by view, on the tasks that the mean covers."""
        ids = {v: [t.id for t in in_view(self.tasks, v) if t.id in self.judged] for v in VIEWS}
        return {
            name: {view: mean_metrics([seed.judged[id_] for id_ in ids[view]]) for view in VIEWS}
            for name, seed in self.seeds.items()
        }

    @property
    def notes(self) -> list[str]:
        overalls = ", ".join(
            f"{name} {views['pooled']['overall']:.1f}"
            for name, views in self.by_seed.items()
            if views["pooled"]
        )
        note = f"A mean over {len(self.seeds)} seeds, whose Overall is: {overalls}."
        if len(self.seeds) < ENOUGH_SEEDS:
            note += " Two seeds say little about their spread, so use three or more."
        return [*super().notes, note]


def pooled(seeds: Mapping[str, Scoreboard]) -> Scoreboard:
    """Pool results on the same tasks, by name. One result is returned as it is."""
    first, *others = boards = list(seeds.values())
    if not others:
        return first
    return PooledBoard(
        tasks=first.tasks,
        samples=[sample for board in boards for sample in board.samples],
        judges=first.judges,
        caveats=list(dict.fromkeys(caveat for board in boards for caveat in board.caveats)),
        maker={k: v for k, v in first.maker.items() if all(b.maker.get(k) == v for b in others)},
        seeds=seeds,
    )


def seed_metrics(board: Scoreboard) -> list[ByTask]:
    seeds = board.seeds.values() if isinstance(board, PooledBoard) else [board]
    return [seed.judged for seed in seeds]


def seeds_to_json(board: Scoreboard) -> dict[str, Any] | None:
    return board.by_seed if isinstance(board, PooledBoard) else None


def seeds_notes(boards: Iterable[Scoreboard]) -> list[str]:
    are_pooled = [isinstance(board, PooledBoard) for board in boards]
    if not any(are_pooled):
        return []
    note = "The intervals include the spread between seeds"
    return [f"{note}." if all(are_pooled) else f"{note}, but not for a result of one seed."]
