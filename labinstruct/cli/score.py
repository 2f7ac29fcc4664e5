from pathlib import Path

from labinstruct.cli.printing import OutputFlags, list_unjudged
from labinstruct.eval.entries import Reader
from labinstruct.eval.report.score_tables import scores_document
from labinstruct.runs.results import open_one


def run(
    *, verdicts: str, data: Path | None = None, level: str | None = None, output: OutputFlags
) -> int:
    """Compute the paper's nine figures, by level and pooled, with intervals.

    Args:
        verdicts: The folder that holds <task>.json, or human ratings as ratings.json:MODEL.
        data: Their data folder. An evaluation or a run needs none.
        level: L1 or L2 alone.
    """
    board = open_one(verdicts, Reader(data, level)).board
    output.show(scores_document(board, verdicts))
    return list_unjudged(board.unjudged)
