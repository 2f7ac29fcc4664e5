from dataclasses import replace
from pathlib import Path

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
    level: str | None = None,
) -> int:
    """Write a page that works offline: tables, curves, and each video beside its verdicts.

    Args:
        results: One run, or any of what `leaderboard` takes. Two are compared in pairs.
        out: The page. By default report.html: within a lone run or evaluation, or else here.
            Videos outside its folder are copied beside it.
        published: Add the paper's eight models.
        data: The data folder, for verdicts and ratings.
        videos: Their videos' folder, or a folder of those by model.
        level: L1 or L2 alone.
    """
    if not results:
        raise InputError("Name the evaluations or the run to report on.")
    reader = Reader(data, level)
    entries = open_all(results, reader)
    home = Path(results[0]) if len(results) == 1 else None
    out = out or Path(home if home and (home / "report.html").exists() else "", "report.html")
    if out.suffix.lower() not in (".html", ".htm"):
        out /= "report.html"
    refuse_other_page(out)
    if home and RunFolder(home).record():
        write_run_report(RunFolder(home), out, reader, published)
    else:
        filmed = [_with_videos(entry, videos, len(entries)) for entry in entries]
        write_report(out, ", ".join(entry.name for entry in entries), filmed, published=published)
    print(out)
    return 0


def _with_videos(entry: Entry, videos: Path | None, models: int) -> Entry:
    if entry.videos or not videos:
        return entry
    own = videos if models == 1 and not (videos / entry.name).is_dir() else videos / entry.name
    if not own.is_dir():
        raise InputError(f"--videos: {own} is no folder, so {entry.name} would have no videos.")
    return replace(entry, videos=own)
