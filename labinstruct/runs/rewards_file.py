"""A step's rewards.json: the reward and the advantage that training used for each rollout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from labinstruct.data.task import Level, Task
from labinstruct.files import write_json
from labinstruct.reward.terms import Reward
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import Record, read_record

FORMAT = 1
REWARDS = "rewards.json"


class StoredReward(Record):
    reward: float | None = None
    terms: dict[str, float] | None = None
    """Each term of the reward before weighting, by name."""
    advantage: float | None = None
    failure: str | None = None
    """Why the video has no reward of its own. A refused one has its group's lowest."""

    @classmethod
    def of(cls, reward: Reward | Failure, advantage: float | None) -> Self:
        if isinstance(reward, Failure):
            return cls(failure=reward.reason)
        return cls(
            reward=reward.total, terms=reward.terms, advantage=advantage, failure=reward.refusal
        )


class StoredGroup(Record):
    task: str
    level: Level
    instruction: str
    videos: list[StoredReward]

    @classmethod
    def of(
        cls, task: Task, rewards: Sequence[Reward | Failure], advantages: Sequence[float | None]
    ) -> Self:
        videos = [StoredReward.of(*both) for both in zip(rewards, advantages, strict=True)]
        return cls(task=task.id, level=task.level, instruction=task.instruction, videos=videos)


class StoredStep(Record):
    format: int = FORMAT
    groups: list[StoredGroup]


def write_rewards(step_folder: Path, groups: list[StoredGroup]) -> None:
    write_json(step_folder / REWARDS, StoredStep(groups=groups).model_dump(mode="json"))


def read_rewards(step_folder: Path) -> list[StoredGroup]:
    """Return the groups by slot. A step that has not recorded them has none."""
    file = step_folder / REWARDS
    return read_record(StoredStep, file, FORMAT).groups if file.exists() else []
