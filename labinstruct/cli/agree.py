from pathlib import Path

from labinstruct.cli.flags import LevelFlag
from labinstruct.cli.printing import OutputFlags
from labinstruct.errors import InputError
from labinstruct.eval.reader import Reader
from labinstruct.report.agreement_tables import agreement_document, published_agreement_document
from labinstruct.runs.results import open_results


def run(
    verdicts: tuple[str, ...] = (),
    /,
    *,
    published: bool = False,
    data: Path | None = None,
    level: LevelFlag = None,
    output: OutputFlags,
) -> int:
    """Measure how well two judges agree on the same videos, on single items and on scores.

    Args:
        verdicts: Two results, one from each judge.
            Each is a folder of verdicts, an evaluation, or human ratings.
            It can also be a folder that has one folder of verdicts for each model.
        published: Compare the paper's VLM judge with its human raters instead.
        data: The data folder with the tasks. Only folders of verdicts and ratings.json need it.
        level: Use only the tasks of this level: L1 or L2.
    """
    if len(verdicts) != (0 if published else 2):
        raise InputError("Give exactly two sets of verdicts, or pass --published with none.")
    sides = [open_results(reference, Reader(data, level)) for reference in verdicts]
    output.show(published_agreement_document() if published else agreement_document(*sides))
    return 0
