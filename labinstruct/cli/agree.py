from pathlib import Path

from labinstruct.cli.printing import OutputFlags
from labinstruct.errors import InputError
from labinstruct.eval.analysis.agreement import agreement, published_agreement
from labinstruct.eval.entries import Reader
from labinstruct.runs.results import open_results


def run(
    verdicts: tuple[str, ...] = (),
    /,
    *,
    published: bool = False,
    data: Path | None = None,
    level: str | None = None,
    output: OutputFlags,
) -> int:
    """How well two judges agree on the same videos: item by item, and on the scores.

    Args:
        verdicts: Two of: a folder of verdicts, a folder of those by model, an evaluation, or human
            ratings.
        published: Instead, the paper's VLM against its human raters.
        data: The data folder, for verdicts and ratings.
        level: L1 or L2 alone.
    """
    if len(verdicts) != (0 if published else 2):
        raise InputError("Name two sets of verdicts, or pass --published alone.")
    sides = [open_results(reference, Reader(data, level)) for reference in verdicts]
    output.show(published_agreement() if published else agreement(*sides))
    return 0
