"""The videos that a report and W&B show: chosen by position, never by how well they did."""

from dataclasses import dataclass
from pathlib import Path

from labinstruct.benchmark.folder import spread
from labinstruct.benchmark.task import Task
from labinstruct.eval.generating import video_path
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.reward.scoring import missed
from labinstruct.reward.verdicts import Answer, Failure

SAMPLE_COUNT = 12


@dataclass(frozen=True)
class Sample:
    task: Task
    video: Path
    overall: float | None
    missed: list[Answer]
    failure: str | None


def samples(board: Scoreboard, videos: Path) -> list[Sample]:
    def sample(task: Task) -> Sample:
        outcome, video = board.outcomes[task.id], video_path(videos, task)
        if isinstance(outcome, Failure):
            return Sample(task, video, None, [], outcome.reason)
        return Sample(task, video, board.judged[task.id]["overall"], missed(outcome), None)

    return [sample(task) for task in spread(board.tasks, SAMPLE_COUNT)]
