"""A model's scores, from 0 to 100.

Each metric is computed per video, averaged over a task's samples, and then averaged over tasks.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from labinstruct.caveats import SYNTHETIC, Caveat, CaveatKind, is_contaminated, texts
from labinstruct.data.contamination import caveats_of
from labinstruct.data.coverage import describe_coverage, is_whole_benchmark
from labinstruct.data.groups import discipline_of, domains_of, is_model_labelled, is_synthetic
from labinstruct.data.task import Task
from labinstruct.eval.causes import Causes
from labinstruct.eval.judging import find_video, verdict_file
from labinstruct.eval.protocol import protocol_differences
from labinstruct.eval.samples import Metrics, Sample, Seen, sample_folder, sample_numbers
from labinstruct.eval.summary import VIEWS, Summary, in_view, mean_metrics, views_to_json
from labinstruct.files import digest, json_bytes
from labinstruct.origin import Maker, VideoOrigin, one_maker
from labinstruct.reward.evaluator import Outcome
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdict_files import REPLACED, Stored, VerdictFile
from labinstruct.reward.verdicts import Failure
from labinstruct.video.decoding import VideoError, opened, video_stream

FORMAT = 1


@dataclass(frozen=True)
class Scoreboard:
    tasks: Sequence[Task]
    samples: Sequence[Sample]
    judges: Sequence[Identity]
    caveats: Sequence[Caveat] = ()
    maker: Maker = field(default_factory=dict)
    """The model, adapter and settings that made the videos, if that is known."""

    @classmethod
    def read(
        cls,
        tasks: Sequence[Task],
        verdicts: Path,
        caveats: Sequence[Caveat] = (),
        per_task: int = 1,
        videos: Path | None = None,
    ) -> Self:
        """Read verdicts, and check their origin. By default, they say where their videos are."""
        samples: list[Sample] = []
        judges: list[Identity] = []
        for task in tasks:
            for number in sample_numbers(per_task):
                file = verdict_file(sample_folder(verdicts, number), task)
                if not (stored := file.read()):
                    samples.append(Sample(task, number, file.why_absent()))
                    continue
                video = videos and find_video(sample_folder(videos, number), task)
                outcome, origin = _checked(file, stored, video)
                video = video or (origin.video_in(file.path.parent) if origin else None)
                samples.append(Sample(task, number, outcome, origin, _seen(stored, video)))
                if stored.identity not in judges:
                    judges.append(stored.identity)

        origins = {verdicts / s.name: s.origin for s in samples if s.origin}
        makers = ((name, origin.maker) for name, origin in origins.items())
        maker = one_maker(makers, "Generate and judge each model in folders of its own.")
        caveats = caveats or [caveat for origin in origins.values() for caveat in origin.caveats]
        if any(map(is_synthetic, tasks)):
            caveats = [*caveats, SYNTHETIC]
        return cls(tasks, samples, judges, caveats, maker).with_caveats(caveats_of(verdicts))

    def with_caveats(self, more: Sequence[Caveat]) -> Self:
        return replace(self, caveats=[*dict.fromkeys([*more, *self.caveats])])

    def of_tasks(self, tasks: Sequence[Task]) -> Self:
        return replace(self, tasks=tasks, samples=[s for s in self.samples if s.task in tasks])

    @cached_property
    def judged(self) -> dict[str, Metrics]:
        """The metrics of each judged task: the mean over its judged samples."""
        by_task = defaultdict(list)
        for sample in self.samples:
            if sample.metrics:
                by_task[sample.task.id].append(sample.metrics)
        return {id_: mean for id_, each in by_task.items() if (mean := mean_metrics(each))}

    @property
    def unjudged(self) -> dict[str, str]:
        """The reason why each unjudged video has no verdicts, by the video's name."""
        return {s.name: s.failure for s in self.samples if s.failure is not None}

    def summary(self, tasks: Sequence[Task]) -> Summary:
        return Summary.of(tasks, self.judged)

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
    def causes(self) -> Causes:
        return Causes.of([sample.answers for sample in self.samples if sample.answers])

    @property
    def fingerprint(self) -> str:
        return digest(json_bytes([self.maker, list(map(str, self.judges)), self.judged]))

    @property
    def instructions(self) -> dict[str, str]:
        """A fingerprint of the instruction that the model was given, by task."""
        given = {s.task.id: s.origin.instruction for s in self.samples if s.origin}
        return {task.id: given.get(task.id) or digest(task.instruction) for task in self.tasks}

    @property
    def samples_per_task(self) -> int:
        return max(
            Counter(task for task, _ in {(s.task.id, s.number) for s in self.samples}).values()
        )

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
        return [*notes, *texts(self.caveats)]

    def to_json(self) -> dict[str, Any]:
        differences = protocol_differences(self.tasks, self.samples, self.judges, self.caveats)
        return {
            "format": FORMAT,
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
            "origin": self.maker,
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


def _seen(stored: Stored, video: Path | None) -> Seen | None:
    """If the verdicts do not record the size, the video's header has it."""
    if not (stored.judge_frames and stored.judge_fps):
        return None
    size = stored.judge_size
    if video and not size:
        with suppress(VideoError), opened(video) as container:
            size = video_stream(container).width, video_stream(container).height
    return Seen(stored.judge_frames / stored.judge_fps, size)


def _checked(
    file: VerdictFile, stored: Stored, video: Path | None
) -> tuple[Outcome, VideoOrigin | None]:
    origin = stored.video_origin
    if origin is None:  # older verdicts are believed to be about the video that is beside them
        return stored.answers_to(file.task), file.origin_of(video) if video else None
    if origin.is_outdated_by(video or origin.video_in(file.path.parent)):
        return Failure.of(REPLACED), None
    return stored.answers_to(file.task), origin
