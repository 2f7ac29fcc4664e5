import logging
from pathlib import Path

from labinstruct.benchmark.folder import load_tasks
from labinstruct.benchmark.prepare import prepare
from labinstruct.benchmark.sources import load_sources
from labinstruct.cli.printing import print_either
from labinstruct.progress import printable

logger = logging.getLogger(__name__)


def run(*, data: Path = Path("data"), json: bool = False) -> int:
    """Cut reference clips and first frames from the source videos that you have collected.

    Run it again after you add videos. It cuts only what is missing.

    Args:
        data: The data folder, which holds source_videos/ and source_annotations/.
        json: Print the result as one JSON document.
    """
    tasks = load_tasks(data)
    prepared = prepare(data, load_sources(data, tasks))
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
    print_either(json, result, summary)
    return int(bool(prepared.failures))
