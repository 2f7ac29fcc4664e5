"""Stepwise generation: a chain of planned segments, each from the last frame of the one before."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from PIL import Image

from labinstruct.caveats import Caveat
from labinstruct.data.task import Level, Task
from labinstruct.distributed.world import ALONE, World
from labinstruct.errors import InputError, RunStopped
from labinstruct.eval.planner import Brief, Planner, Segment, segment_task
from labinstruct.models.base import GenerationFailed, Generator, VideoRequest, VideoResult
from labinstruct.models.hosted.generator import HostedGenerator
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationParams, SegmentSettings, StepwiseSettings
from labinstruct.models.whole_inputs import require_whole
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges import Identity
from labinstruct.reward.scoring import merit
from labinstruct.reward.verdicts import Failure
from labinstruct.seeds import derive_seed
from labinstruct.video.clip import Clip

if TYPE_CHECKING:
    from labinstruct.models.pipeline_generator import PipelineGenerator


@dataclass(frozen=True)
class Chain(Clip):
    plan: Sequence[Mapping[str, Any]]
    """What made each segment. It is stored in the video's meta.json."""


def require_chainable(model: Model, settings: SegmentSettings) -> None:
    if model.spec.json_captions:
        raise InputError(
            f"{model.name} was trained on JSON captions, but a planner writes plain sentences. "
            "Leave out stepwise."
        )
    if settings.frames.L1 == 1:
        raise InputError("A segment has Level 1's frames, and needs more than 1. Raise frames.L1.")


def brief_of(task: Task, settings: SegmentSettings) -> Brief | None:
    """A video of one segment needs a plan only for the questions by which it is picked."""
    if settings.clips_of(task) == 1:
        return None
    count = settings.segments_of(task)
    seconds = settings.frames_of(task) / (settings.fps or 1) / count
    return Brief(task.first_frame, task.instruction, count, seconds)


def planned_segments(
    tasks: Sequence[Task],
    model: Model,
    settings: SegmentSettings,
    planner: Planner,
    judge: Evaluator | None,
    world: World,
) -> dict[str, list[Task] | Failure]:
    """Return the segments of each task that needs a plan. All ranks call this together."""

    def check(brief: Brief, plan: Sequence[Segment]) -> None:
        steps = [
            Task(f"segment {number}", Level.L1, segment.instruction, (), brief.photo)
            for number, segment in enumerate(plan, 1)
        ]
        if len(steps) > 1:
            require_whole(replace(model, cuts_inputs=False), steps, settings)

    def segments(task: Task, plan: Sequence[Segment]) -> list[Task]:
        """A single segment keeps the task's own instruction."""
        return [
            segment_task(task, n, s.instruction if len(plan) > 1 else task.instruction, s.questions)
            for n, s in enumerate(plan, 1)
        ]

    briefs = {task.id: (task, brief) for task in tasks if (brief := brief_of(task, settings))}
    if not briefs:
        return {}
    own, meter = world.assign([*briefs.values()]), judge.meter if judge else None
    plans = planner.plan_all([brief for _, brief in own], check, meter, world.size)
    found = [
        (task.id, plan if isinstance(plan, Failure) else segments(task, plan))
        for (task, _), plan in zip(own, plans, strict=True)
    ]
    return dict(world.gather(found))


@dataclass(frozen=True)
class StepwiseGenerator:
    inner: "PipelineGenerator"
    settings: StepwiseSettings
    planner: Planner
    picker: Identity | None

    # `planned` fills these in.
    plans: Mapping[str, list[Task] | Failure] = field(default_factory=dict)
    evaluator: Evaluator | None = None
    world: World = ALONE

    @classmethod
    def around(
        cls, inner: Generator, chosen: StepwiseSettings, planner: Planner, judge: Identity | None
    ) -> Self:
        if isinstance(inner, HostedGenerator):
            raise InputError("--stepwise needs a local model's frames, and this model is hosted.")
        if chosen.candidates > 1 and not judge:
            raise InputError("--candidates needs a judge to pick among them. Give --judge.model.")
        local = cast("PipelineGenerator", inner)
        stepping = {"stepwise": True, "candidates": chosen.candidates}
        settings = StepwiseSettings(**local.settings.of_videos() | stepping)
        require_chainable(local.model, settings)
        return cls(local, settings, planner, judge if chosen.candidates > 1 else None)

    def provenance(self, task: Task) -> dict[str, Any]:
        return self.inner.provenance(task) | {
            "stepwise": True,
            "segment_frames": self.settings.frames.L1,
            "candidates": self.settings.candidates,
            "planner": self.planner.identity.model_dump(),
            "picker": self.picker.model_dump() if self.picker else None,
        }

    def params(self, task: Task) -> GenerationParams:
        return self.inner.params(task)

    def caveats(self, tasks: Sequence[Task]) -> list[Caveat]:
        marks = self.planner.identity.marks + (self.picker.marks if self.picker else [])
        return self.settings.labels + self.inner.caveats(tasks) + marks

    def require_whole(self, tasks: Sequence[Task]) -> None:
        self.inner.require_whole(self.settings.given_whole(tasks))

    def require_room(self) -> None:
        self.inner.require_room()

    def planned(self, tasks: Sequence[Task], judge: Evaluator | None, world: World) -> Self:
        """All ranks call this together, and plan before any of them makes a pass."""
        plans = planned_segments(tasks, self.inner.model, self.settings, self.planner, judge, world)
        return replace(self, plans=plans, evaluator=judge, world=world)

    def refusal(self, task: Task) -> GenerationFailed | None:
        try:
            return next(filter(None, map(self.inner.refusal, self._steps(task))), None)
        except GenerationFailed as failure:
            return failure

    def generate_all(self, requests: Iterable[VideoRequest]) -> Iterator[VideoResult]:
        self.inner.family()  # before the first request, from which on sharded ranks wait
        for request in requests:
            try:
                yield request, self._generate(request)
            except GenerationFailed as failure:
                yield request, failure

    def _generate(self, request: VideoRequest) -> Clip:
        task, family = request.task, self.inner.family()
        steps, whole = self._steps(task), self.params(task)
        params, clips_owed = self.settings.of_a_clip(whole), self.settings.clips_of(task)

        def make(step: Task, seed: int) -> Clip:
            nonlocal clips_owed
            clips_owed -= 1
            if self.world.is_sharded:
                self.world.gather([])  # a rank that waits for a pick must not seem to hang
            return family.generate(step, params, seed)

        pixels: list[Any] = []
        plan = []
        try:
            if request.is_padding:
                raise GenerationFailed("another process makes this video")
            with TemporaryDirectory() as folder:
                for number, step in enumerate(steps):
                    if pixels:  # families read a file, and a PNG loses nothing
                        step = replace(step, first_frame=Path(folder, f"{number}.png"))
                        Image.fromarray(pixels[-1]).save(step.first_frame)
                    seeds = _seeds(request.seed, number, self.settings.candidates)
                    clips = [make(step, seed) for seed in seeds]
                    best = self._pick(step, clips)
                    pixels.extend(clips[best].pixels[1 if pixels else 0 :])
                    plan.append(_record(step, params.frames, seeds[best]))
        except (GenerationFailed, InputError, RunStopped):
            while self.world.is_sharded and clips_owed:  # the other ranks need this one's passes
                with suppress(GenerationFailed):
                    make(steps[0], seed=0)
            raise
        # Cutting off the frames that are too many would cut off the last action.
        kept = np.linspace(0, len(pixels) - 1, whole.frames).round().astype(int)
        return Chain(np.stack([pixels[n] for n in kept]), whole.fps, plan)

    def _steps(self, task: Task) -> list[Task]:
        if not brief_of(task, self.settings):
            return [segment_task(task, 1, task.instruction, ())]
        if isinstance(plan := self.plans[task.id], Failure):
            raise GenerationFailed(plan.reason)
        return plan

    def _pick(self, step: Task, clips: Sequence[Clip]) -> int:
        """Return the index of the best, or of the earliest among equals."""
        if len(clips) == 1:
            return 0
        assert self.evaluator
        merits = []
        for future in [self.evaluator.submit(step, clip) for clip in clips]:
            if isinstance(answers := future.result(), Failure):
                raise GenerationFailed(f"the judge could not pick for {step.id}: {answers.reason}")
            merits.append(merit(answers))
        return merits.index(max(merits))


def _seeds(seed: int, segment: int, candidates: int) -> list[int]:
    """The very first is the video's own, so a video of one clip is that of a single shot."""
    return [derive_seed(seed, segment, n) if segment or n else seed for n in range(candidates)]


def _record(step: Task, frames: int, seed: int) -> dict[str, Any]:
    questions = [item.model_dump(mode="json") for item in step.checklist]
    return {"instruction": step.instruction, "questions": questions, "frames": frames, "seed": seed}
