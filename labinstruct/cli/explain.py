from collections.abc import Sequence
from pathlib import Path

from labinstruct.benchmark.task import Task
from labinstruct.cli.flags import LevelFlag
from labinstruct.cli.printing import OutputFlags, list_unjudged
from labinstruct.errors import InputError
from labinstruct.eval.entries import Reader
from labinstruct.eval.report.score_tables import explanation_document
from labinstruct.runs.results import open_one
from labinstruct.schema import fold


def run(
    result: str,
    /,
    *,
    task: str | None = None,
    data: Path | None = None,
    level: LevelFlag = None,
    output: OutputFlags,
) -> int:
    """List the closed gates and missed critical items that lowered each video's score.

    Args:
        result: An evaluation, a run, a run's round (such as RUN:3), or a folder of verdicts.
        task: A task's id, or the number at its start.
            Show only this task, with every item that it missed.
        data: The data folder with the tasks. Only folders of verdicts and ratings.json need it.
        level: Use only the tasks of this level: L1 or L2.
    """
    board = open_one(result, Reader(data, level)).board
    if task is not None:
        named = _named(board.tasks, task)
        if len(named) != 1:
            raise InputError(
                f"--task is {task}, which matches {len(named)} tasks of {result}. "
                f"Give one task's id, such as {board.tasks[0].id}."
            )
        board = board.of_tasks(named)
    output.show(explanation_document(board, every_miss=task is not None))
    return list_unjudged(board.unjudged)


def _named(tasks: Sequence[Task], name: str) -> list[Task]:
    """An exact id wins over another spelling of an id, and that wins over the start of an id."""
    start = f"{fold(name)}_".lstrip("0")
    return (
        [task for task in tasks if task.id == name]
        or [task for task in tasks if fold(task.id) == fold(name)]
        or [task for task in tasks if f"{fold(task.id)}_".lstrip("0").startswith(start)]
    )
