from pathlib import Path

from labinstruct.cli.printing import OutputFlags, list_unjudged
from labinstruct.eval.analysis.comparison import Comparison
from labinstruct.eval.entries import Reader, unjudged_in
from labinstruct.runs.results import open_pair


def run(
    first: str,
    second: str,
    /,
    *,
    data: Path | None = None,
    level: str | None = None,
    output: OutputFlags,
) -> int:
    """SECOND minus FIRST, paired by task, with intervals and the tasks won and lost.

    Args:
        first: An evaluation, a run's round such as RUN:0, or a folder of verdicts.
        second: Another. A run alone means its best round on dev.
        data: The data folder, for verdicts and ratings.
        level: L1 or L2 alone.
    """
    entries = open_pair(first, second, Reader(data, level))
    output.show(Comparison(*entries).document())
    return list_unjudged(unjudged_in(entries))
