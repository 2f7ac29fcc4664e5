from pathlib import Path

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
    level: str | None = None,
    output: OutputFlags,
) -> int:
    """Why videos scored as they did: closed gates and missed critical items, and their sums.

    Args:
        result: An evaluation, a run or its round such as RUN:3, or a folder of verdicts.
        task: An id, or its leading number. Shows that task alone, with every missed item.
        data: The data folder, for verdicts and ratings.
        level: L1 or L2 alone.
    """
    board = open_one(result, Reader(data, level)).board
    if task is not None:
        named = [t for t in board.tasks if f"{fold(t.id)}_".startswith(f"{fold(task)}_")]
        if len(named) != 1:
            raise InputError(
                f"--task is {task}, which names {len(named)} tasks of {result}. "
                f"Give an id, such as {board.tasks[0].id}."
            )
        board = board.of_tasks(named)
    output.show(explanation_document(board, every_miss=task is not None))
    return list_unjudged(board.unjudged)
