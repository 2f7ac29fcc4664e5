from pathlib import Path

from labinstruct.cli.flags import LevelFlag
from labinstruct.cli.printing import OutputFlags, list_unjudged
from labinstruct.cli.quality import QualityFlags
from labinstruct.eval.reader import Reader
from labinstruct.report.score_tables import scores_document
from labinstruct.runs.results import open_one


def run(
    *,
    verdicts: str,
    data: Path | None = None,
    level: LevelFlag = None,
    output: OutputFlags,
    quality: QualityFlags,
) -> int:
    """Compute the paper's nine metrics for each level and pooled, with confidence intervals.

    Args:
        verdicts: A folder of <task>.json verdicts, an evaluation, a run, or ratings.json:MODEL.
            Add :best-of to score only the best video of each task.
        data: The data folder with the tasks. Only folders of verdicts and ratings.json need it.
        level: Use only the tasks of this level: L1 or L2.
    """
    result = open_one(verdicts, Reader(data, level))
    output.show(quality.added_to(scores_document(result, verdicts), [result]))
    return list_unjudged(result.unjudged_by_any)
