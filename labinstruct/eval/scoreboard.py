"""A model's score: each figure per video, averaged by level, from 0 to 100."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Self, TypeAlias

from labinstruct.benchmark.task import Level, Task
from labinstruct.eval.judging import verdict_file
from labinstruct.reward.evaluator import Outcome
from labinstruct.reward.judges import Identity
from labinstruct.reward.scoring import FIGURES, Score, score
from labinstruct.reward.verdicts import Failure

FORMAT = 1
BENCHMARK_TASKS = 204
VIEWS = ("L1", "L2", "pooled")

Figures: TypeAlias = dict[str, float]


def percent(one: Score) -> Figures:
    return {name: 100 * value for name, value in asdict(one).items()}


def by_view(videos: Iterable[tuple[Level, Figures]]) -> dict[str, Figures | None]:
    """Pooled is the mean over all videos, not of the two levels. No videos give None."""
    pools: dict[str, list[Figures]] = {view: [] for view in VIEWS}
    for level, figures in videos:
        pools[level].append(figures)
        pools["pooled"].append(figures)
    return {
        view: {name: fmean(video[name] for video in pool) for name in FIGURES} if pool else None
        for view, pool in pools.items()
    }


@dataclass(frozen=True)
class Scoreboard:
    tasks: Sequence[Task]
    outcomes: dict[str, Outcome]
    judges: Sequence[Identity]
    caveats: Sequence[str] = ()

    @classmethod
    def read(cls, tasks: Sequence[Task], verdicts: Path, caveats: Sequence[str] = ()) -> Self:
        outcomes: dict[str, Outcome] = {}
        judges: list[Identity] = []
        for task in tasks:
            file = verdict_file(verdicts, task)
            stored = file.read()
            outcomes[task.id] = stored.answers_to(task) if stored else file.why_absent()
            if stored and stored.identity not in judges:
                judges.append(stored.identity)
        return cls(tasks, outcomes, judges, caveats)

    @cached_property
    def judged(self) -> dict[str, Figures]:
        outcomes = self.outcomes.items()
        return {id_: percent(score(o)) for id_, o in outcomes if not isinstance(o, Failure)}

    @property
    def unjudged(self) -> dict[str, str]:
        """The reason, by task."""
        return {id_: o.reason for id_, o in self.outcomes.items() if isinstance(o, Failure)}

    @cached_property
    def views(self) -> dict[str, Figures | None]:
        return by_view((t.level, self.judged[t.id]) for t in self.tasks if t.id in self.judged)

    def coverage(self, view: str = "pooled") -> dict[str, int]:
        ids = [task.id for task in self.tasks if view in ("pooled", task.level)]
        return {"judged": sum(id_ in self.judged for id_ in ids), "total": len(ids)}

    @property
    def notes(self) -> list[str]:
        """What a reader must know before quoting these figures."""
        notes = [*dict.fromkeys(judge.caveat for judge in self.judges if judge.caveat)]
        if len(self.judges) > 1:
            notes.append("These verdicts come from different judges, so their mean is no one's.")
        if len(self.tasks) != BENCHMARK_TASKS:
            notes.append(f"Tasks: {len(self.tasks)}, where the benchmark has {BENCHMARK_TASKS}.")
        if self.unjudged:
            notes.append(f"Unjudged, and left out of the means: {len(self.unjudged)}.")
        return [*notes, *self.caveats]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "coverage": self.coverage(),
            **self.views,
            "tasks": self.judged,
            "unjudged": self.unjudged,
            "judges": [judge.model_dump() for judge in self.judges],
            "notes": self.notes,
        }
