"""The result of an evaluation, with its scores from 0 to 100.

Each metric is computed per video, averaged over a task's samples, and then averaged over tasks.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from labinstruct.caveats import Caveat, CaveatKind, is_contaminated, texts
from labinstruct.data.coverage import describe_coverage, is_whole_benchmark
from labinstruct.data.groups import discipline_of, domains_of, is_model_labelled
from labinstruct.data.task import Task
from labinstruct.eval.causes import Causes
from labinstruct.eval.rules import FOLLOW_PROTOCOL
from labinstruct.eval.samples import (
    Metrics,
    Sample,
)
from labinstruct.eval.spec import EvalSpec
from labinstruct.eval.summary import VIEWS, Summary, in_view, mean_metrics, views_to_json
from labinstruct.files import digest
from labinstruct.migrations import SCORES_FORMAT
from labinstruct.origin import OF_TASK
from labinstruct.reward.judges import Identity

if TYPE_CHECKING:
    from labinstruct.eval.best_of import BestOf

ENOUGH_SEEDS = 3


@dataclass(frozen=True)
class EvalResult:
    """What made some videos, and each one's answers or failure. All scores are derived from it."""

    name: str
    """What tables call it."""
    tasks: Sequence[Task]
    samples: Sequence[Sample]
    judges: Sequence[Identity]
    caveats: Sequence[Caveat] = ()
    system: Mapping[str, Any] = field(default_factory=dict)
    """The model, adapter and settings that made the videos, if that is known."""
    videos: Path | None = None
    raters: frozenset[Path] = frozenset()
    """The folders of the people whose answers these are."""
    best_of: "BestOf | None" = None
    """The score against N, if it was asked for."""
    seeds: Sequence["EvalResult"] = ()
    """The results that it pools. It then has the samples of all, and the videos of the first."""

    @classmethod
    def pooled(cls, seeds: Sequence["EvalResult"]) -> "EvalResult":
        """Pool results on the same tasks. One result is returned as it is."""
        first, *others = seeds
        if not others:
            return first
        return cls(
            name=", ".join(seed.name for seed in seeds),
            tasks=first.tasks,
            samples=[sample for seed in seeds for sample in seed.samples],
            judges=first.judges,
            caveats=list(dict.fromkeys(caveat for seed in seeds for caveat in seed.caveats)),
            system={
                k: v for k, v in first.system.items() if all(s.system.get(k) == v for s in others)
            },
            videos=first.videos,
            seeds=tuple(seeds),
        )

    @cached_property
    def spec(self) -> EvalSpec:
        tasks = {
            task.id: {"checklist": task.checklist, "instruction": digest(task.instruction)}
            for task in self.tasks
        }
        for sample in self.samples:
            own, meta = tasks[sample.task.id], sample.video.meta if sample.video else {}
            own |= {key: meta[key] for key in OF_TASK if key in meta and key != "instruction"}
            if sample.origin and sample.origin.instruction:
                own["instruction"] = sample.origin.instruction
        return EvalSpec(self.system, samples=self.samples_per_task, judges=self.judges, tasks=tasks)

    @property
    def each_seed(self) -> Sequence["EvalResult"]:
        return self.seeds or [self]

    def with_caveats(self, more: Sequence[Caveat]) -> Self:
        return replace(self, caveats=[*dict.fromkeys([*more, *self.caveats])])

    def of_tasks(self, tasks: Sequence[Task]) -> Self:
        return replace(self, tasks=tasks, samples=[s for s in self.samples if s.task in tasks])

    @cached_property
    def judged(self) -> dict[str, Metrics]:
        """The metrics of each judged task: the mean over its judged samples."""
        if self.seeds:  # a task counts only if every seed has it, so that they have equal weight
            by_seed = [seed.judged for seed in self.seeds]
            shared = [id_ for id_ in by_seed[0] if all(id_ in judged for judged in by_seed)]
            return {id_: mean_metrics([judged[id_] for judged in by_seed]) or {} for id_ in shared}
        by_task = defaultdict(list)
        for sample in self.samples:
            if sample.metrics:
                by_task[sample.task.id].append(sample.metrics)
        return {id_: mean for id_, each in by_task.items() if (mean := mean_metrics(each))}

    @property
    def unjudged(self) -> dict[str, str]:
        """The reason why each unjudged video has no verdicts, by the video's name."""
        if self.seeds:
            return unjudged_in(self.seeds)
        return {s.name: s.failure for s in self.samples if s.failure is not None}

    @property
    def unjudged_by_any(self) -> dict[str, str]:
        """Also the reason for each video that lacks the verdicts of best-of's second judge."""
        return (self.best_of.chosen.unjudged if self.best_of else {}) | self.unjudged

    def summary(self, tasks: Sequence[Task]) -> Summary:
        return Summary.of(tasks, self.judged, [[seed.judged for seed in self.each_seed]])

    @cached_property
    def views(self) -> dict[str, Summary]:
        """The summaries of Level 1, of Level 2, and of all tasks pooled."""
        return {view: self.summary(in_view(self.tasks, view)) for view in VIEWS}

    @cached_property
    def breakdowns(self) -> dict[str, dict[str, Summary]]:
        """The summaries by discipline and by domain. A task counts in each of its domains."""
        return {
            "discipline": self._by(lambda task: [discipline_of(task)]),
            "domain": self._by(domains_of),
        }

    @cached_property
    def by_seed(self) -> dict[str, dict[str, Metrics | None]]:
        """Each seed's metrics by view, on the tasks that the mean covers."""
        ids = {v: [t.id for t in in_view(self.tasks, v) if t.id in self.judged] for v in VIEWS}
        return {
            seed.name: {v: mean_metrics([seed.judged[id_] for id_ in ids[v]]) for v in VIEWS}
            for seed in self.seeds
        }

    @cached_property
    def causes(self) -> Causes:
        return Causes.of([sample.answers for sample in self.samples if sample.answers])

    @property
    def samples_per_task(self) -> int:
        videos = {(sample.task.id, sample.number) for sample in self.each_seed[0].samples}
        return max(Counter(task for task, _ in videos).values())

    @property
    def is_subset(self) -> bool:
        return not is_whole_benchmark(self.tasks)

    @property
    def is_contaminated(self) -> bool:
        return is_contaminated(self.caveats)

    @property
    def judge_caveats(self) -> list[Caveat]:
        caveats = []
        for judge in self.judges:
            kind = CaveatKind.SIMULATED if judge.simulated else CaveatKind.OTHER
            if judge.caveat:
                caveats.append(Caveat(kind=kind, text=judge.caveat))
        return list(dict.fromkeys(caveats))

    @property
    def notes(self) -> list[str]:
        """What a reader must know before quoting these scores."""
        notes = texts(self.judge_caveats)
        if len(self.judges) > 1:
            notes.append("These verdicts come from different judges, and the means mix them.")
        if self.is_subset:
            notes.append(describe_coverage(self.tasks))
        if drafted := sum(map(is_model_labelled, self.tasks)):
            notes.append(f"Tasks that are model-labelled, and not approved: {drafted:,}.")
        if self.samples_per_task > 1:
            notes.append(f"Each task's scores are means over {self.samples_per_task} samples.")
        if self.unjudged:
            notes.append(
                f"Videos that are unjudged, and left out of the means: {len(self.unjudged)}."
            )
        return [*notes, *texts(self.caveats), *([self._seeds_note] if self.seeds else [])]

    @property
    def _seeds_note(self) -> str:
        overalls = ", ".join(
            f"{name} {views['pooled']['overall']:.1f}"
            for name, views in self.by_seed.items()
            if views["pooled"]
        )
        note = f"A mean over {len(self.seeds)} seeds, whose Overall is: {overalls}."
        if len(self.seeds) < ENOUGH_SEEDS:
            note += " Two seeds say little about their spread, so use three or more."
        return note

    def to_json(self) -> dict[str, Any]:
        differences = [name for name, holds in FOLLOW_PROTOCOL.items() if not holds(self)]
        return {
            "format": SCORES_FORMAT,
            **views_to_json(self.views),
            "protocol": {"paper": not differences, "differences": differences},
            "whole_benchmark": not self.is_subset,
            "samples_per_task": self.samples_per_task,
            **{
                f"by_{kind}": {name: summary.to_json() for name, summary in groups.items()}
                for kind, groups in self.breakdowns.items()
            },
            "causes": self.causes.to_json(),
            "tasks": self.judged,
            "unjudged": self.unjudged,
            "origin": self.system,
            "judges": [judge.model_dump() for judge in self.judges],
            "caveats": [c.model_dump(mode="json") for c in (*self.judge_caveats, *self.caveats)],
            "notes": self.notes,
        }

    def _by(self, groups_of: Callable[[Task], Iterable[str]]) -> dict[str, Summary]:
        members = defaultdict(list)
        for task in self.tasks:
            for group in groups_of(task):
                members[group].append(task)
        return {group: self.summary(members[group]) for group in sorted(members)}


def unjudged_in(results: Sequence[EvalResult]) -> dict[str, str]:
    """Return the reason for each unjudged video, by the names of its result and of the video."""
    return {f"{r.name}, {video}": why for r in results for video, why in r.unjudged.items()}
