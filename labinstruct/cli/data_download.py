from pathlib import Path

from labinstruct.benchmark.coverage import describe_coverage
from labinstruct.benchmark.download import REPOSITORY, download
from labinstruct.benchmark.folder import load_tasks


def run(
    *, out: Path = Path("data"), revision: str | None = None, repository: str = REPOSITORY
) -> int:
    """Download the official specs and checklists from the Hugging Face Hub into a data folder.

    Args:
        out: The data folder to write. Its release.json records the downloaded revision.
        revision: The commit, tag or branch to download.
            By default, it is the revision in release.json, or the newest for a new folder.
        repository: The name of the data set on the Hub.
    """
    release = download(out, repository, revision)
    print(f"{release.repository} at {release.revision} is in {out}")
    print(describe_coverage(load_tasks(out)))
    print(f"The release has no first frames. Next, run: labinstruct data sources --data {out}")
    return 0
