import logging
from pathlib import Path

from labinstruct.cli.printing import print_either
from labinstruct.data.folder import load_tasks
from labinstruct.data.prepare import prepare
from labinstruct.data.sources import files_of, load_sources
from labinstruct.progress import printable

logger = logging.getLogger(__name__)

UNPLACED_SHOWN = 20


def run(*, data: Path = Path("data"), json: bool = False) -> int:
    """Cut reference clips and first frames from the source videos that you have collected.

    Run it again after you add videos. It cuts only what is missing. A video may keep the name
    that yt-dlp or its data set gave it.

    Args:
        data: The data folder, which holds source_videos/ and source_annotations/.
        json: Print the result as one JSON document.
    """
    tasks = load_tasks(data)
    sources = load_sources(data, tasks)
    unplaced = {str(file): why for file, why in files_of(data, sources).unplaced.items()}
    _warn_of_unplaced(unplaced)
    prepared = prepare(data, sources)
    waiting = [task.id for task in tasks if not task.first_frame.is_file()]
    for task, reason in prepared.failures.items():
        logger.warning(printable(f"Failed: {task}: {reason}"))
    summary = (
        f"Newly cut tasks: {len(prepared.new)}. "
        f"{len(tasks) - len(waiting)} of {len(tasks)} tasks have a first frame."
    )
    if waiting:
        summary += f"\nTo list the missing videos, run: labinstruct data sources --data {data}"
    result = {"new": prepared.new, "failed": prepared.failures, "without_first_frame": waiting}
    print_either(json, {**result, "unplaced": unplaced}, summary)
    return int(bool(prepared.failures))


def _warn_of_unplaced(reasons: dict[str, str]) -> None:
    for file in list(reasons)[:UNPLACED_SHOWN]:
        logger.warning(printable(f"Not used: {file}: {reasons[file]}."))
    if (rest := len(reasons) - UNPLACED_SHOWN) > 0:
        logger.warning(f"{rest:,} more files are not used. --json lists them all.")
    if reasons:
        logger.warning(
            "If such a file is a missing video, give it the name that `labinstruct data sources` "
            "shows."
        )
