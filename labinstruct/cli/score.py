from pathlib import Path

from labinstruct.benchmark.folder import load_tasks
from labinstruct.cli.printing import list_unjudged, print_scores
from labinstruct.errors import InputError
from labinstruct.eval.scoreboard import Scoreboard


def run(*, data: Path, verdicts: Path, level: str | None = None, json: bool = False) -> int:
    """Compute the paper's nine figures, by level and pooled.

    Args:
        data: A data folder.
        verdicts: The folder that holds <task>.json.
        level: L1 or L2 alone.
        json: Print one JSON document, with each task's figures.
    """
    tasks = load_tasks(data, level)
    if not any((verdicts / f"{t.id}{end}").exists() for t in tasks for end in (".json", ".failed")):
        raise InputError(f"{verdicts} has no verdicts on these tasks, such as {tasks[0].id}.json.")
    board = Scoreboard.read(tasks, verdicts)
    print_scores([board], str(verdicts), as_json=json)
    return list_unjudged(board.unjudged)
