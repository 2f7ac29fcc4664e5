from pathlib import Path

from labinstruct.analysis.comparison import Comparison
from labinstruct.analysis.rows import open_rows
from labinstruct.cli.flags import LevelFlag
from labinstruct.cli.printing import OutputFlags, list_unjudged
from labinstruct.cli.quality import QualityFlags
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import unjudged_in
from labinstruct.report.comparison_tables import comparison_document


def run(
    first: str,
    second: str,
    /,
    *,
    data: Path | None = None,
    level: LevelFlag = None,
    output: OutputFlags,
    quality: QualityFlags,
) -> int:
    """Compare two results task by task: SECOND minus FIRST, with confidence intervals.

    Args:
        first: An evaluation, a run's round (such as RUN:0), or a folder of verdicts.
            A1,A2,A3 pools several seeds of one method, and NAME=RESULT gives the result a name.
        second: The result to compare with the first.
            RUN without a round means the run's best round on the dev set.
        data: The data folder with the tasks. Only folders of verdicts and ratings.json need it.
        level: Use only the tasks of this level: L1 or L2.
    """
    results = open_rows([first, second], Reader(data, level), one_each=True)
    output.show(quality.added_to(comparison_document(Comparison(*results)), results))
    return list_unjudged(unjudged_in(results))
