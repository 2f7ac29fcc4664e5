"""The rollouts that a run has kept on disk."""

from pathlib import Path

from labinstruct.benchmark.folder import load_tasks
from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.train.run_folder import RunFolder


def kept_rollouts(run: RunFolder, data: Path) -> list[tuple[Task, Path]]:
    """In the order in which they were made. Each video's verdicts are in the .json beside it."""
    tasks = {task.id: task for task in load_tasks(data)}
    videos = sorted(run.path.glob("rollouts/round-*/step-*/group-*/*/[0-9]*.mp4"))
    if not videos:
        raise InputError(f"{run.path} has kept no rollouts. Train with rollout.keep_groups unset.")
    if unknown := next((video for video in videos if video.parent.name not in tasks), None):
        raise InputError(f"{data} lacks the task of {unknown}. Name the run's training data.")
    return [(tasks[video.parent.name], video) for video in videos]
