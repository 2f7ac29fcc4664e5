from pathlib import Path

from labinstruct.analysis.rows import open_rows
from labinstruct.cli.flags import LevelFlag
from labinstruct.cli.printing import OutputFlags, list_unjudged
from labinstruct.errors import InputError
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import unjudged_in
from labinstruct.report.leaderboard_tables import leaderboard_document


def run(
    results: tuple[str, ...] = (),
    /,
    *,
    published: bool = False,
    overall_only: bool = False,
    data: Path | None = None,
    level: LevelFlag = None,
    output: OutputFlags,
) -> int:
    """Rank models by Overall, with confidence intervals and the number of judged tasks.

    Args:
        results: Evaluations, runs, folders of verdicts, or human ratings.
            RUN means the run's best round on the dev set, and RUN:0 means its base model.
            A1,A2,A3 pools several seeds of one method, and NAME=RESULT gives the row a name.
        published: Add the published scores of the paper's eight models.
        overall_only: Print only the table of Overall, without those of the other eight metrics.
        data: The data folder with the tasks. Only folders of verdicts and ratings.json need it.
        level: Use only the tasks of this level: L1 or L2.
    """
    if not (results or published):
        raise InputError("Give the evaluations or runs to rank, or pass --published.")
    rows = open_rows(results, Reader(data, level))
    output.show(leaderboard_document(rows, published, overall_only))
    return list_unjudged(unjudged_in(rows))
