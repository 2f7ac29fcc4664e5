from pathlib import Path

from labinstruct.benchmark.coverage import describe_coverage
from labinstruct.benchmark.download import REPOSITORY, download
from labinstruct.benchmark.folder import load_tasks


def run(
    *, out: Path = Path("data"), revision: str | None = None, repository: str = REPOSITORY
) -> int:
    """Get the official specs and checklists from the Hub, as a data folder.

    Args:
        out: The data folder. Its release.json records the revision.
        revision: A commit, tag or branch. By default the recorded one, or else the newest.
        repository: The data set on the Hub.
    """
    release = download(out, repository, revision)
    print(f"{release.repository} at {release.revision} is in {out}")
    print(describe_coverage(load_tasks(out)))
    print(f"It comes without first frames. Next: labinstruct data sources --data {out}")
    return 0
