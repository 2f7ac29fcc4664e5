"""Make a step's groups of videos, and collect their rewards."""

import shutil
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any

from labinstruct.benchmark.task import Level, Task
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import RunStopped
from labinstruct.files import write_bytes
from labinstruct.models.base import Flow, GenerationFailed
from labinstruct.reward.evaluator import Evaluator, Outcome
from labinstruct.reward.scoring import Score, reward, score
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.reward.verdicts import Failure
from labinstruct.seeds import derive_seed
from labinstruct.train.advantages import advantages
from labinstruct.train.collapse import glance, signs
from labinstruct.train.encodings import Encodings
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.video.clip import Clip


@dataclass(frozen=True)
class Group:
    """One task's videos. It stays on the rank that made it."""

    step: int
    slot: int
    task: Task
    folder: Path
    flow: Flow | None = None
    """None if the model refused the task."""
    record: list[Any] = field(default_factory=list)
    outcomes: list[Future[Outcome]] = field(default_factory=list)
    glances: list[Any] = field(default_factory=list)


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
    signs: dict[str, float] = field(default_factory=dict)
    """Of collapse."""

    @property
    def has_signal(self) -> bool:
        return any(self.advantages)


@dataclass(frozen=True)
class Rollouts:
    plan: Plan
    policy: Policy
    world: TorchWorld
    evaluator: Evaluator

    def of_step(self, round_: int, step: int, tasks: Sequence[Task]) -> list[Group]:
        """This rank's groups. Returns once all are written; the judge works on them meanwhile."""
        frames, updates = (
            self.plan.recipe.rollout.frames_of,
            self.plan.recipe.train.updates_per_step,
        )
        slots = self.world.assign(range(len(tasks)), lambda slot: frames(tasks[slot]), updates)
        folder = self.plan.folder.rollouts(round_, step)
        groups = [
            self._roll_out(Group(step, n, tasks[n], folder / f"group-{n:03}" / tasks[n].id))
            for n in slots
        ]
        self.world.barrier()  # before waiting for the judge: others may need this rank's shards
        return groups

    def results(self, own: Sequence[Group]) -> list[GroupResult]:
        """Of every rank's groups. It waits for the judge."""
        results = self.world.gather([self._result(group) for group in own])
        return sorted(results, key=lambda result: result.slot)

    def prune(self, groups: Sequence[Group]) -> None:
        keep = self.plan.recipe.rollout.keep_groups
        for group in groups:
            if keep is not None and group.slot >= keep:
                shutil.rmtree(group.folder.parent)

    def _roll_out(self, group: Group) -> Group:
        seed, settings, family = self.plan.recipe.seed, self.plan.recipe.rollout, self.policy.family
        task, params, members = (
            group.task,
            self.plan.rollout_params(group.task),
            range(settings.group_size),
        )
        encodings = Encodings(
            family, self.plan.folder.encodings if settings.keep_encodings else None
        )
        try:
            flow = family.flow(task, params, encodings.of(task, params))
        except GenerationFailed as refusal:
            return replace(group, outcomes=[self._submit(group, n, refusal) for n in members])

        start_seed = derive_seed(seed, "first noise", group.step, group.slot)
        seeds = [derive_seed(seed, "rollout", group.step, group.slot, member) for member in members]
        for latents in self.policy.objective.sample(flow, start_seed, seeds, group.record):
            if not latents.isfinite().all():
                raise RunStopped(
                    f"The model's output for {task.id} is not finite. Start again with a lower "
                    "train.learning_rate."
                )
            for clip in flow.decode(latents):
                group.outcomes.append(self._submit(group, len(group.outcomes), clip))
        return replace(group, flow=flow)

    def _result(self, group: Group) -> GroupResult:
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
            signs=signs(group.glances),
        )

    def _submit(self, group: Group, member: int, clip: Clip | GenerationFailed) -> Future[Outcome]:
        """A video that was withheld leaves its group, like one that the judge failed on."""
        video = group.folder / f"{member:03}.mp4"
        verdicts = video.with_suffix(".json")
        if isinstance(clip, GenerationFailed):
            VerdictFile(verdicts, group.task).write_failure(failure := Failure.of(clip))
            settled: Future[Outcome] = Future()
            settled.set_result(failure)
            return settled
        group.glances.append(glance(clip))
        write_bytes(video, clip.to_mp4())
        return self.evaluator.submit(group.task, video, verdicts)
