from pathlib import Path

from labinstruct.cli.printing import OutputFlags
from labinstruct.errors import InputError
from labinstruct.eval.analysis.calibration import calibration
from labinstruct.eval.entries import Reader
from labinstruct.eval.ratings_file import HUMAN
from labinstruct.runs.results import open_all, open_results


def run(
    results: tuple[str, ...], /, *, ratings: str, data: Path | None = None, output: OutputFlags
) -> int:
    """Estimate the Overall that people would give all videos, from a rated sample and the judge.

    Args:
        results: Evaluations, runs' rounds or folders of verdicts, as they were named to `rate`.
        ratings: The --out of `rate`, one rater's folder in it, or an official ratings.json.
        data: The data folder, for bare verdicts and ratings.json.
    """
    if not results:
        raise InputError("Name the evaluations or runs whose videos were rated.")
    reader = Reader(data)
    judged, rated = open_all(results, reader), open_results(ratings, reader)
    if any(HUMAN in entry.board.judges for entry in judged):
        raise InputError("Name the judge's results first, and people's with --ratings.")
    output.show(calibration(judged, rated))
    return 0
