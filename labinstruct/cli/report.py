from dataclasses import replace
from pathlib import Path

from labinstruct.cli.flags import LevelFlag
from labinstruct.errors import InputError
from labinstruct.eval.entries import Entry, Reader
from labinstruct.eval.report.html_report import write_report
from labinstruct.eval.report.pages import refuse_other_page
from labinstruct.runs.folder import RunFolder
from labinstruct.runs.report import write_run_report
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
            Two results are compared task by task.
        out: The HTML file to write.
            For a single run or evaluation, the default is report.html in its folder.
            Otherwise, the default is report.html in the current folder.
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
    home = Path(results[0]) if len(results) == 1 else None
    if out is None:
        out = home if home and (home / "report.html").exists() else Path()
        out /= "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        out /= "report.html"
    refuse_other_page(out)
    if home and RunFolder(home).record():
        write_run_report(RunFolder(home), out, reader, published)
    else:
        shown = [_with_videos(entry, videos, len(entries)) for entry in entries]
        write_report(out, ", ".join(entry.name for entry in entries), shown, published=published)
    print(out)
    return 0


def _with_videos(entry: Entry, videos: Path | None, models: int) -> Entry:
    if entry.videos or not videos:
        return entry
    own = videos if models == 1 and not (videos / entry.name).is_dir() else videos / entry.name
    if not own.is_dir():
        raise InputError(f"--videos: {own} is not a folder, so {entry.name} has no videos.")
    return replace(entry, videos=own)
