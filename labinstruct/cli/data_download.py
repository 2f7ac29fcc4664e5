import logging
from pathlib import Path

from labinstruct.data.coverage import describe_coverage
from labinstruct.data.download import REPOSITORY, complete_from_github, download, missing_files
from labinstruct.data.folder import load_tasks
from labinstruct.errors import InputError

logger = logging.getLogger(__name__)


def run(
    *, out: Path = Path("data"), revision: str | None = None, repository: str = REPOSITORY
) -> int:
    """Download the official tasks from the Hub, and what the Hub lacks from the authors' GitHub.

    Args:
        out: The data folder to write. Its release.json records the downloaded revision.
        revision: The commit, tag or branch to download.
            By default, it is the revision in release.json, or the newest for a new folder.
        repository: The name of the data set on the Hub.
    """
    release = download(out, repository, revision)
    tasks, status = load_tasks(out), 0
    try:
        complete_from_github(out, tasks)
    except InputError as error:
        logger.warning(f"{error} Check the connection, and run the same command again.")
        status = 1
    print(f"{release.repository} at {release.revision} is in {out}")
    print(describe_coverage(tasks))
    print(f"The release has no first frames. Next, run: labinstruct data sources --data {out}")
    for name, blocked in missing_files(out, tasks).items():
        print(f"Still missing: {name}. {blocked}")
    return status
