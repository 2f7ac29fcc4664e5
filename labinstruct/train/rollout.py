"""Make a step's groups of videos, and collect their rewards."""

import shutil
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from labinstruct.benchmark.task import Level, Task
from labinstruct.errors import RunStopped
from labinstruct.files import write_bytes
from labinstruct.models.family import Family, Flow
from labinstruct.models.generator import GenerationFailed
from labinstruct.reward.evaluator import Evaluator, Outcome
from labinstruct.reward.scoring import Score, reward, score
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.reward.verdicts import Failure
from labinstruct.seeds import derive_seed
from labinstruct.train.advantages import advantages
from labinstruct.train.objective import Objective
from labinstruct.train.plan import Plan
from labinstruct.video.clip import Clip


@dataclass(frozen=True)
class Batch:
    """Videos that went through the model together. They are replayed together, too."""

    members: range
    flow: Flow
    record: Any


@dataclass(frozen=True)
class Group:
    """One task's videos. It stays on the rank that made it."""

    step: int
    slot: int
    task: Task
    folder: Path
    batches: list[Batch] = field(default_factory=list)
    outcomes: list[Future[Outcome]] = field(default_factory=list)


@dataclass(frozen=True)
class GroupResult:
    """What every rank learns of a group."""

    slot: int
    level: Level
    scores: list[Score]
    rewards: list[float]
    """Of the judged videos."""
    failures: list[str]
    advantages: list[float | None]
    """Of every video."""

    @property
    def has_signal(self) -> bool:
        return any(self.advantages)


@dataclass(frozen=True)
class Rollouts:
    plan: Plan
    family: Family
    objective: Objective
    evaluator: Evaluator

    def roll_out(self, round_: int, step: int, slot: int, task: Task) -> Group:
        """Returns once the videos are written. The judge works on them meanwhile."""
        seed, settings = self.plan.recipe.seed, self.plan.recipe.rollout
        folder = self.plan.folder.rollouts(round_, step) / f"group-{slot:03}" / task.id
        group = Group(step, slot, task, folder)
        try:
            flow = self.family.flow(task, self.plan.rollout_shot(task))
        except GenerationFailed as refusal:
            for member in range(settings.group_size):
                group.outcomes.append(self._submit(group, member, refusal))
            return group

        start_seed = derive_seed(seed, "first noise", step, slot)
        for first in range(0, settings.group_size, settings.batch_size):
            members = range(first, min(first + settings.batch_size, settings.group_size))
            seeds = [derive_seed(seed, "rollout", step, slot, member) for member in members]
            latents, record = self.objective.sample(flow, start_seed, seeds)
            if not latents.isfinite().all():
                raise RunStopped(
                    f"The model's output for {task.id} is not finite. Start again with a lower "
                    "train.learning_rate."
                )
            group.batches.append(Batch(members, flow, record))
            for member, clip in zip(members, flow.decode(latents), strict=True):
                group.outcomes.append(self._submit(group, member, clip))
        return group

    def result(self, group: Group) -> GroupResult:
        """Wait for the judge."""
        recipe = self.plan.recipe
        outcomes = [future.result() for future in group.outcomes]
        judged = {i: o for i, o in enumerate(outcomes) if not isinstance(o, Failure)}
        rewards = [reward(answers, recipe.reward.dense) for answers in judged.values()]
        if recipe.reward.shuffle:
            Random(derive_seed(recipe.seed, "shuffle", group.step, group.slot)).shuffle(rewards)
        by_member = dict(zip(judged, rewards, strict=True))
        return GroupResult(
            slot=group.slot,
            level=group.task.level,
            scores=[score(answers) for answers in judged.values()],
            rewards=rewards,
            failures=[outcome.reason for outcome in outcomes if isinstance(outcome, Failure)],
            advantages=advantages([by_member.get(member) for member in range(len(outcomes))]),
        )

    def prune(self, groups: Sequence[Group]) -> None:
        keep = self.plan.recipe.rollout.keep_groups
        for group in groups:
            if keep is not None and group.slot >= keep:
                shutil.rmtree(group.folder.parent)

    def _submit(self, group: Group, member: int, clip: Clip | GenerationFailed) -> Future[Outcome]:
        """A video that was withheld leaves its group, like one that the judge failed on."""
        video = group.folder / f"{member:03}.mp4"
        verdicts = video.with_suffix(".json")
        if isinstance(clip, GenerationFailed):
            VerdictFile(verdicts, group.task).write_failure(failure := Failure.of(clip))
            settled: Future[Outcome] = Future()
            settled.set_result(failure)
            return settled
        write_bytes(video, clip.to_mp4())
        return self.evaluator.submit(group.task, video, verdicts)
