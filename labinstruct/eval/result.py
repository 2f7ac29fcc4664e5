"""The result of an evaluation, with its scores from 0 to 100.

Each metric is computed per video, averaged over a task's samples, and then averaged over tasks.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from labinstruct.caveats import OTHER_INSTRUCTIONS, Caveat, CaveatKind, is_contaminated, texts
from labinstruct.data.coverage import describe_coverage, is_whole_benchmark
from labinstruct.data.groups import discipline_of, domains_of, is_model_labelled
from labinstruct.data.task import Task
from labinstruct.eval.causes import Causes
from labinstruct.eval.rules import FOLLOW_PROTOCOL
from labinstruct.eval.samples import Metrics, Sample
from labinstruct.eval.spec import EvalSpec
from labinstruct.eval.summary import (
    VIEWS,
    Bounds,
    Summary,
    bounds_of,
    in_view,
    mean_bounds,
    mean_metrics,
    views_to_json,
)
from labinstruct.files import digest
from labinstruct.migrations import SCORES_FORMAT
from labinstruct.origin import OF_TASK
from labinstruct.reward.judges import Identity

if TYPE_CHECKING:
    from labinstruct.eval.best_of import BestOf

CONTAMINATED_LABEL, UNCHECKED = "contaminated", "unchecked"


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
        if self.has_other_instructions:  # they are then part of the system, and not of the tasks
            for own in tasks.values():
                own["rewritten"] = own.pop("instruction")
        return EvalSpec(self.system, samples=self.samples_per_task, judges=self.judges, tasks=tasks)

    @property
    def each_seed(self) -> Sequence["EvalResult"]:
        return self.seeds or [self]

    def with_caveats(self, more: Sequence[Caveat]) -> Self:
        return replace(self, caveats=[*dict.fromkeys([*more, *self.caveats])])

    def of_tasks(self, ids: Container[str]) -> Self:
        return replace(
            self,
            tasks=[task for task in self.tasks if task.id in ids],
            samples=[sample for sample in self.samples if sample.task.id in ids],
            seeds=[seed.of_tasks(ids) for seed in self.seeds],
        )

    @cached_property
    def judged(self) -> dict[str, Metrics]:
        """The metrics of each judged task: the mean over its judged samples."""
        by_task = defaultdict(list)
        for seed in self.seeds:
            for id_, metrics in seed.judged.items():
                by_task[id_].append(metrics)
        videos = by_task if self.seeds else self._judged_videos
        return {id_: mean for id_, each in videos.items() if (mean := mean_metrics(each))}

    @cached_property
    def bounds(self) -> dict[str, Bounds]:
        """Each task's metrics with its unjudged videos at 0, and at 100."""
        if self.seeds:
            return {
                t.id: mean_bounds([seed.bounds[t.id] for seed in self.seeds]) for t in self.tasks
            }
        counts = Counter(task for task, _ in {(s.task.id, s.number) for s in self.samples})
        shares = {id_: len(videos) / counts[id_] for id_, videos in self._judged_videos.items()}
        return {t.id: bounds_of(self.judged.get(t.id), shares.get(t.id, 0)) for t in self.tasks}

    @cached_property
    def _judged_videos(self) -> dict[str, list[Metrics]]:
        """By task. A video that several people rated has a sample for each, and gets their mean."""
        by_video, by_task = defaultdict(list), defaultdict(list)
        for sample in self.samples:
            if sample.metrics:
                by_video[sample.task.id, sample.number].append(sample.metrics)
        for (id_, _), each in by_video.items():
            by_task[id_].append(mean_metrics(each) or {})
        return by_task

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
        return Summary.of(
            tasks, self.judged, self.bounds, [[seed.judged for seed in self.each_seed]]
        )

    @cached_property
    def views(self) -> dict[str, Summary]:
        """The summaries of Level 1, of Level 2, and of all tasks pooled."""
        asked = self.asked_tasks
        return {
            view: replace(
                self.summary(in_view(self.tasks, view)), was_asked=bool(in_view(asked, view))
            )
            for view in VIEWS
        }

    @cached_property
    def asked_tasks(self) -> list[Task]:
        """Its tasks, without a level that was left out."""
        levels = {sample.task.level for sample in self.samples if sample.was_asked}
        return [task for task in self.tasks if task.level in levels]

    @cached_property
    def breakdowns(self) -> dict[str, dict[str, Summary]]:
        """The summaries by discipline and by domain. A task counts in each of its domains."""
        return {
            "discipline": self._by(lambda task: [discipline_of(task)]),
            "domain": self._by(domains_of),
        }

    @cached_property
    def by_seed(self) -> dict[str, dict[str, Metrics | None]]:
        """Each seed's metrics by view."""
        return {s.name: {view: s.views[view].metrics for view in VIEWS} for s in self.seeds}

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
            caveats += judge.marks
        return list(dict.fromkeys(caveats))

    @cached_property
    def has_other_instructions(self) -> bool:
        """Whether the model was given instructions other than those of its data folder."""
        given = ((s.origin.instruction, s.task.instruction) for s in self.samples if s.origin)
        return any(c.kind is OTHER_INSTRUCTIONS.kind for c in self.caveats) or any(
            found not in (None, digest(own)) for found, own in given
        )

    @cached_property
    def departures(self) -> list[str]:
        """The names of all in which it departs from the paper's protocol."""
        return [name for name, holds in FOLLOW_PROTOCOL.items() if not holds(self)]

    @cached_property
    def labels(self) -> list[str]:
        """The few words that stand beside its name, wherever its scores are shown."""
        flags = {
            CONTAMINATED_LABEL: self.is_contaminated,
            UNCHECKED: any(sample.is_unchecked for sample in self.samples),
            "other instructions": self.has_other_instructions,
            f"best of {self.system.get('best_of')}": "best_of" in self.system,
        }
        of_system = texts(caveat for caveat in self.caveats if caveat.kind is CaveatKind.LABEL)
        return [*(word for word, applies in flags.items() if applies), *of_system]

    @property
    def notes(self) -> list[str]:
        """The sentences that say what its scores are scores of."""
        notes = texts(self.judge_caveats)
        if self.is_subset:
            notes.append(describe_coverage(self.tasks))
        if drafted := sum(map(is_model_labelled, self.tasks)):
            notes.append(f"Tasks that are model-labelled, and not approved: {drafted:,}.")
        if self.samples_per_task > 1:
            notes.append(f"Each task's scores are means over {self.samples_per_task} samples.")
        if self.unjudged:
            notes.append(
                f"Unjudged videos: {len(self.unjudged)}. A score given as 'A to B' is A with these "
                "at 0, and B with them at 100."
            )
        if UNCHECKED in self.labels:
            notes.append("Unchecked verdicts do not record which video they are about.")
        labelled = (CaveatKind.LABEL, CaveatKind.OTHER_INSTRUCTIONS)
        notes += texts(caveat for caveat in self.caveats if caveat.kind not in labelled)
        if self.seeds:
            each = (f"{seed.name} {seed.views['pooled'].number().text}" for seed in self.seeds)
            notes.append(
                f"A mean over {len(self.seeds)} seeds, whose Overall is: {', '.join(each)}."
            )
        return notes

    @property
    def protocol(self) -> dict[str, Any]:
        return {"paper": not self.departures, "differences": self.departures}

    def to_json(self) -> dict[str, Any]:
        return {
            "format": SCORES_FORMAT,
            **views_to_json(self.views, every_mean=True),
            "protocol": self.protocol,
            "labels": self.labels,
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
