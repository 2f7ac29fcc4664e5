from pathlib import Path

from labinstruct.cli.printing import OutputFlags
from labinstruct.errors import InputError
from labinstruct.eval.ratings_file import HUMAN
from labinstruct.eval.reader import Reader
from labinstruct.report.agreement_tables import calibration_document
from labinstruct.runs.results import open_all, open_results


def run(
    results: tuple[str, ...], /, *, ratings: str, data: Path | None = None, output: OutputFlags
) -> int:
    """Estimate the Overall that people would give all videos, from a judge and a rated sample.

    Args:
        results: The judge's results on the videos that were given to `rate`.
            These are evaluations, rounds of runs, or folders of verdicts.
        ratings: The --out folder of `rate`, or one rater's folder in it.
            It can also be a ratings.json from the official survey page.
        data: The data folder with the tasks. Only folders of verdicts and ratings.json need it.
    """
    if not results:
        raise InputError("Give the evaluations or runs whose videos were rated.")
    reader = Reader(data)
    judged, rated = open_all(results, reader), open_results(ratings, reader)
    if any(HUMAN in result.judges for result in judged):
        raise InputError(
            "The positional arguments include human ratings. Give the judge's results there, "
            "and the human ratings with --ratings."
        )
    output.show(calibration_document(judged, rated))
    return 0
