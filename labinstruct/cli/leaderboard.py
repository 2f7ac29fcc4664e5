from pathlib import Path

from labinstruct.cli.printing import OutputFlags, list_unjudged
from labinstruct.errors import InputError
from labinstruct.eval.analysis.leaderboard import leaderboard
from labinstruct.eval.entries import Reader, unjudged_in
from labinstruct.runs.results import open_all


def run(
    results: tuple[str, ...] = (),
    /,
    *,
    published: bool = False,
    data: Path | None = None,
    level: str | None = None,
    output: OutputFlags,
) -> int:
    """Rank models, with intervals and coverage.

    Args:
        results: Evaluations, runs (RUN is its best round on dev; RUN:0 its base model), folders of
            verdicts, or human ratings.
        published: Add the paper's eight models.
        data: The data folder, for verdicts and ratings.
        level: L1 or L2 alone.
    """
    if not (results or published):
        raise InputError("Name evaluations or runs to rank, or pass --published.")
    entries = open_all(results, Reader(data, level))
    output.show(leaderboard(entries, published))
    return list_unjudged(unjudged_in(entries))
