from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from labinstruct.benchmark.task import Level
from labinstruct.cli.flags import LevelFlag
from labinstruct.errors import InputError
from labinstruct.eval.entries import Entry, Reader
from labinstruct.eval.report.html_report import write_report
from labinstruct.eval.report.pages import REPORT, PageKind, kind_of_folder
from labinstruct.files import LOCK, locked
from labinstruct.runs.folder import RunFolder
from labinstruct.runs.report import background_of, write_run_report
from labinstruct.runs.results import open_all


def run(
    results: tuple[str, ...],
    /,
    *,
    out: Path | None = None,
    published: bool = False,
    data: Path | None = None,
    videos: Path | None = None,
    level: LevelFlag = None,
) -> int:
    """Write an HTML page that works offline, with tables, charts, videos and their verdicts.

    Args:
        results: One run, or any results that `leaderboard` accepts.
            A run's page compares its best round on the dev set with its base model.
            Two results are compared task by task.
        out: The HTML file to write.
            For a single run or evaluation, the default is report.html in its folder.
            Otherwise, the default is report.html in the current folder.
            With --level, the default name is report-L1.html or report-L2.html.
            Videos from outside the page's folder are copied into it.
        published: Add the published scores of the paper's eight models.
        data: The data folder with the tasks. Only folders of verdicts and ratings.json need it.
        videos: The videos that belong to folders of verdicts or to ratings.
            Give one folder, or a folder with a subfolder for each model.
        level: Use only the tasks of this level: L1 or L2.
    """
    if not results:
        raise InputError("Give the evaluations or the run to report on.")
    reader = Reader(data, level)
    entries = open_all(results, reader)
    entries = [_with_videos(entry, videos, len(entries)) for entry in entries]
    home = Path(results[0]) if len(results) == 1 else None
    page = _page(out, home, level)
    with _locked_briefly(page.parent):
        if home and RunFolder(home).record():
            write_run_report(RunFolder(home), page, reader, published)
        else:
            title = ", ".join(entry.name for entry in entries)
            background = background_of(entries)
            write_report(page, title, entries, (), published, level=level, background=background)
    print(page)
    return 0


def _page(out: Path | None, home: Path | None, level: str | None) -> Path:
    if out:
        return out if out.suffix.lower() in (".html", ".htm") else out / REPORT
    name = f"report-{Level(level)}.html" if level else REPORT
    if home and (kind_of_folder(home) is not PageKind.REPORT or (home / REPORT).exists()):
        return home / name
    return Path(name)


@contextmanager
def _locked_briefly(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, and leave no lock file in a folder that is to be sent."""
    had_lock_file = (folder / LOCK).exists()
    with locked(folder):
        try:
            yield
        finally:
            if not had_lock_file:
                (folder / LOCK).unlink()


def _with_videos(entry: Entry, videos: Path | None, models: int) -> Entry:
    if entry.videos or not videos:
        return entry
    own = videos if models == 1 and not (videos / entry.name).is_dir() else videos / entry.name
    if not own.is_dir():
        raise InputError(f"--videos: {own} is not a folder, so {entry.name} has no videos.")
    return entry.with_videos(own)
