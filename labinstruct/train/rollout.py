"""Sample a step's groups of videos, hand each video to the judge, and collect the rewards."""

import shutil
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random

import av
import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load, save

from labinstruct.benchmark.task import Level, Task
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import RunStopped
from labinstruct.files import digest, write_bytes
from labinstruct.models.base import Encoding, Family, Flow, GenerationFailed
from labinstruct.models.settings import GenerationParams
from labinstruct.reward.evaluator import Evaluator, Outcome
from labinstruct.reward.scoring import Score, score
from labinstruct.reward.terms import Pixels, Reward
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.reward.verdicts import Failure
from labinstruct.seeds import derive_seed
from labinstruct.train.monitor.collapse import Thumbnails, collapse_metrics, thumbnails
from labinstruct.train.objectives.base import Trajectory
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.video.clip import Clip

ENCODING_FORMAT = 1


@dataclass
class Group:
    """The videos of one task in one step. A group stays on the rank that sampled it."""

    step: int
    slot: int
    """Its position among the step's groups, over all ranks."""
    task: Task
    folder: Path
    flow: Flow | None = None
    """This is None if the model refused the task."""
    trajectories: list[Trajectory] = field(default_factory=list)
    verdicts: list[Future[Outcome]] = field(default_factory=list)
    thumbnails: list[Thumbnails] = field(default_factory=list)

    def video(self, member: int) -> Path:
        return self.folder / f"{member:03}.mp4"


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


@dataclass(frozen=True)
class Rollouts:
    plan: Plan
    policy: Policy
    world: TorchWorld
    evaluator: Evaluator

    def sample(self, round_: int, step: int, tasks: Sequence[Task]) -> list[Group]:
        """Return this rank's groups once their videos are written. The judge works meanwhile."""
        recipe, folder = self.plan.recipe, self.plan.folder.rollouts(round_, step)
        frames = [recipe.rollout.frames_of(task) for task in tasks]
        slots = self.world.assign(
            range(len(tasks)), frames.__getitem__, phases=recipe.train.updates_per_step
        )
        groups = [Group(step, n, tasks[n], folder / f"group-{n:03}" / tasks[n].id) for n in slots]
        for group in groups:
            self._sample_group(group)
        self.world.barrier()  # before waiting for the judge: others may need this rank's shards
        return groups

    def rewards(self, own_groups: Sequence[Group]) -> list[GroupRewards]:
        """Wait for the judge, and return the rewards of every rank's groups in order of slot."""
        everyones = self.world.gather([self._reward_group(group) for group in own_groups])
        return sorted(everyones, key=lambda group: group.slot)

    def prune(self, groups: Sequence[Group]) -> None:
        keep = self.plan.recipe.rollout.keep_groups
        for group in groups:
            if keep is not None and group.slot >= keep:
                shutil.rmtree(group.folder.parent)

    def _sample_group(self, group: Group) -> None:
        recipe, family, task = self.plan.recipe, self.policy.family, group.task
        params, members = self.plan.rollout_params(task), range(recipe.rollout.group_size)
        cache = self.plan.folder.encodings if recipe.rollout.keep_encodings else None
        try:
            group.flow = family.flow(task, params, encode(family, task, params, cache))
        except GenerationFailed as refusal:
            for _ in members:
                self._submit(group, refusal)
            return

        group_seed = derive_seed(recipe.seed, "first noise", group.step, group.slot)
        seeds = [derive_seed(recipe.seed, "rollout", group.step, group.slot, n) for n in members]
        for trajectory in self.policy.objective.sample(group.flow, group_seed, seeds):
            if not trajectory.latents.isfinite().all():
                raise RunStopped(
                    f"The model's output for {task.id} is not finite. Start again with a lower "
                    "train.learning_rate."
                )
            group.trajectories.append(trajectory)
            for clip in group.flow.decode(trajectory.latents):
                self._submit(group, clip)

    def _submit(self, group: Group, clip: Clip | GenerationFailed) -> None:
        """A video that the model withheld leaves its group, like one that the judge failed on."""
        video = group.video(len(group.verdicts))
        verdict_file = video.with_suffix(".json")
        if isinstance(clip, GenerationFailed):
            failure = Failure.of(clip)
            VerdictFile(verdict_file, group.task).write_failure(failure)
            group.verdicts.append(Future())
            group.verdicts[-1].set_result(failure)
            return
        group.thumbnails.append(thumbnails(clip))
        write_bytes(video, clip.to_mp4())
        group.verdicts.append(self.evaluator.submit(group.task, video, verdict_file))

    def _reward_group(self, group: Group) -> GroupRewards:
        recipe, params = self.plan.recipe, self.plan.rollout_params(group.task)
        rewards: list[Reward | Failure] = []
        scores = []
        for member, future in enumerate(group.verdicts):
            answers = future.result()
            if isinstance(answers, Failure):
                rewards.append(answers)
                continue
            read_video = partial(_read_video, group.video(member), params)
            rewards.append(self.plan.reward_function(group.task, read_video, answers))
            scores.append(score(answers))
        if recipe.reward.shuffle:
            _shuffle(rewards, derive_seed(recipe.seed, "shuffle", group.step, group.slot))
        collapse = collapse_metrics(group.thumbnails)
        return GroupRewards(group.slot, group.task.level, rewards, scores, collapse)


def encode(family: Family, task: Task, params: GenerationParams, cache: Path | None) -> Encoding:
    """Encode a task's text and photo. The cache is on disk, so memory does not grow with tasks.

    The cache must lie within a run, whose model and tasks cannot change.
    """
    file = None
    if cache:
        dtype = str(family.transformers["transformer"].dtype)
        file = cache / f"v{ENCODING_FORMAT}" / digest(task.id, params.model_dump_json(), dtype)
        with suppress(FileNotFoundError, SafetensorError):  # then it is encoded again
            return _contiguous(load(file.read_bytes()))
    encoding = _contiguous(family.encode(task, params))
    if file:
        write_bytes(file, save(encoding))
    return encoding


def _contiguous(encoding: Encoding) -> Encoding:
    """Kernels round by memory layout, so a cached and a new encoding must have the same one."""
    return {name: tensor.cpu().contiguous().clone() for name, tensor in encoding.items()}


def _read_video(file: Path, params: GenerationParams) -> Pixels:
    """Read a rollout back, since a step's videos would take gigabytes to keep in memory."""
    with av.open(file) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    scale = len(frames[0]) // params.height  # a tiny video was enlarged to be encoded
    video = np.stack(frames)[:, ::scale, ::scale][:, : params.height, : params.width]
    return np.ascontiguousarray(video, np.uint8)


def _shuffle(rewards: list[Reward | Failure], seed: int) -> None:
    """Shuffle in place. A failure stays with its video."""
    members = [member for member, reward in enumerate(rewards) if isinstance(reward, Reward)]
    shuffled = [rewards[member] for member in members]
    Random(seed).shuffle(shuffled)
    for member, reward in zip(members, shuffled, strict=True):
        rewards[member] = reward
