"""Sample a step's groups of videos, hand each video to the judge, and collect the rewards."""

import shutil
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, cast

from labinstruct.background import Background
from labinstruct.data.task import Level
from labinstruct.distributed.torch_world import CPU, copied_to
from labinstruct.distributed.world import Job
from labinstruct.files import write_bytes
from labinstruct.models.base import GenerationFailed
from labinstruct.reward.evaluator import Evaluator, Outcome
from labinstruct.reward.scoring import Score, score
from labinstruct.reward.terms import Reward, refusals_last
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.reward.verdicts import Failure
from labinstruct.runs.rewards_file import StoredGroup, write_rewards
from labinstruct.seeds import derive_seed
from labinstruct.train.batch import Batch, ExampleJob, drawn_steps
from labinstruct.train.monitor.collapse import Thumbnails, collapse_metrics, thumbnails
from labinstruct.train.objectives.base import Sampling, Trajectory
from labinstruct.train.update import Advantages, group_advantages
from labinstruct.video.clip import Clip
from labinstruct.video.sampling import read_pixels

MAX_CLIPS_WAITING = 16


@dataclass(frozen=True)
class VideoReward:
    slot: int
    """The position of its group in the step."""
    member: int
    """Its position in its group."""
    reward: Reward | Failure
    score: Score | None
    thumbnails: Thumbnails | None


@dataclass(frozen=True)
class GroupRewards:
    """What every rank learns about a group."""

    slot: int
    level: Level
    rewards: list[Reward | Failure]
    """One for each video."""
    scores: list[Score]
    """The paper's scores of the videos that have verdicts."""
    collapse_metrics: dict[str, float]

    @property
    def totals(self) -> list[float | None]:
        return [None if isinstance(reward, Failure) else reward.total for reward in self.rewards]

    @property
    def failures(self) -> list[str]:
        return [reward.reason for reward in self.rewards if isinstance(reward, Failure)]

    @property
    def refused(self) -> list[bool]:
        return [isinstance(reward, Reward) and bool(reward.refusal) for reward in self.rewards]

    @property
    def advantages(self) -> Advantages:
        return group_advantages(self.totals, self.refused)


@dataclass
class Rollouts(Batch):
    """The videos of one step: a group for each task. They may be sampled on different ranks."""

    evaluator: Evaluator
    round: int
    _verdicts: dict[tuple[int, int], Future[Outcome] | Failure] = field(default_factory=dict)
    _thumbnails: dict[tuple[int, int], Thumbnails] = field(default_factory=dict)

    def sample(self) -> None:
        """Return once this rank's videos are written. The judge works meanwhile."""
        self.world.barrier()  # the previous step's files are pruned
        started = self._start_groups()
        with Background(MAX_CLIPS_WAITING) as background:
            for (slot, start), is_padding in self.world.distribute(started):
                flow = self.flow(slot)
                trajectory = self._objective.sample(flow, start)
                if is_padding:
                    continue
                self._require_finite(slot, trajectory.latents)
                self._keep(slot, trajectory.members.start, trajectory.examples)
                clips = flow.decode(trajectory.latents)
                for member, clip in zip(trajectory.members, clips, strict=True):
                    background.submit(self._save_and_judge, slot, member, clip)

    def rewards(self) -> list[GroupRewards]:
        """Wait for the judge, and return the rewards of all groups in order of slot."""
        own = [self._reward_video(slot, member) for slot, member in self._verdicts]
        videos = sorted(self.world.gather(own), key=lambda video: (video.slot, video.member))
        size = self.plan.recipe.rollout.group_size
        return [self._reward_group(videos[n : n + size]) for n in range(0, len(videos), size)]

    def examples_of(self, update: int) -> list[ExampleJob]:
        recipe = self.plan.recipe
        if recipe.rollout.window_draws is None:
            return self._examples
        drawn = drawn_steps(recipe.rollout, recipe.seed, self.step, update)
        return [job for job in self._examples if job.item[1].step in drawn]

    def record(self, groups: Sequence[GroupRewards]) -> None:
        """Store what the update used beside the videos. One rank calls this."""
        stored = [
            StoredGroup.of(task, group.rewards, group.advantages)
            for task, group in zip(self.tasks, groups, strict=True)
        ]
        write_rewards(self.plan.folder.rollouts(self.round, self.step), stored)

    def prune(self) -> None:
        super().prune()
        settings = self.plan.recipe.rollout
        if settings.keep_groups is not None:
            for slot in range(settings.keep_groups, len(self.tasks)):
                shutil.rmtree(self._video(slot, 0).parents[1])

    def _start_groups(self) -> list[Job[tuple[int, Trajectory[Any]]]]:
        """Take the steps that a group shares, once for each group."""
        seed, members = self.plan.recipe.seed, range(self.plan.recipe.rollout.group_size)
        slots = [n for n in self.world.assign(range(len(self.tasks))) if self._is_accepted(n)]
        groups = [Job((slot,), self._cost(slot), None, slot) for slot in slots]
        started = []
        for slot, is_padding in self.world.distribute(groups):
            group_seed = derive_seed(seed, "first noise", self.step, slot)
            seeds = [derive_seed(seed, "rollout", self.step, slot, member) for member in members]
            batches = self._objective.start_group(self.flow(slot), group_seed, seeds)
            for batch in () if is_padding else copied_to(batches, CPU):
                size = len(batch.members)
                order = (slot, batch.members.start)
                started.append(Job(order, size * self._cost(slot), size, (slot, batch)))
        return started

    def _is_accepted(self, slot: int) -> bool:
        if refusal := self.refusal(slot):
            for member in range(self.plan.recipe.rollout.group_size):
                self._save_and_judge(slot, member, refusal)
        return not refusal

    def _save_and_judge(self, slot: int, member: int, clip: Clip | GenerationFailed) -> None:
        task, video = self.tasks[slot], self._video(slot, member)
        verdict_file = video.with_suffix(".json")
        if isinstance(clip, GenerationFailed):
            self._verdicts[slot, member] = failure = replace(Failure.of(clip), is_refusal=True)
            VerdictFile(verdict_file, task).write_failure(failure)
            return
        self._thumbnails[slot, member] = thumbnails(clip)
        write_bytes(video, clip.to_mp4())
        self._verdicts[slot, member] = self.evaluator.submit(task, video, verdict_file)

    def _reward_video(self, slot: int, member: int) -> VideoReward:
        task, verdicts = self.tasks[slot], self._verdicts[slot, member]
        answers = verdicts if isinstance(verdicts, Failure) else verdicts.result()
        small = self._thumbnails.get((slot, member))
        if isinstance(answers, Failure):
            return VideoReward(slot, member, answers, None, small)
        params = self.plan.rollout_params(task)
        read_video = partial(read_pixels, self._video(slot, member), (params.width, params.height))
        reward = self.plan.reward_function(task, read_video, answers)
        return VideoReward(slot, member, reward, score(answers), small)

    def _reward_group(self, videos: Sequence[VideoReward]) -> GroupRewards:
        recipe, slot = self.plan.recipe, videos[0].slot
        rewards = refusals_last([video.reward for video in videos])
        if recipe.reward.shuffle:
            _shuffle(rewards, derive_seed(recipe.seed, "shuffle", self.step, slot))
        scores = [video.score for video in videos if video.score]
        collapse = collapse_metrics([v.thumbnails for v in videos if v.thumbnails is not None])
        return GroupRewards(slot, self.tasks[slot].level, rewards, scores, collapse)

    def _video(self, slot: int, member: int) -> Path:
        group = self.plan.folder.rollouts(self.round, self.step) / f"group-{slot:03}"
        return group / self.tasks[slot].id / f"{member:03}.mp4"

    @property
    def _objective(self) -> Sampling[Any]:
        return cast(Sampling[Any], self.policy.objective)


def _shuffle(rewards: list[Reward | Failure], seed: int) -> None:
    """Shuffle in place. A failure stays with its video."""
    members = [member for member, reward in enumerate(rewards) if isinstance(reward, Reward)]
    shuffled = [rewards[member] for member in members]
    Random(seed).shuffle(shuffled)
    for member, reward in zip(members, shuffled, strict=True):
        rewards[member] = reward
