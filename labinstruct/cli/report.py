from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from labinstruct.analysis.rows import RowReference, open_rows
from labinstruct.cli.flags import LevelFlag
from labinstruct.data.task import Level
from labinstruct.errors import InputError
from labinstruct.eval.reader import Reader
from labinstruct.files import LOCK, locked
from labinstruct.report.curves import Curves
from labinstruct.report.html_report import write_report
from labinstruct.report.pages import REPORT, owner_of, refuse_other_page
from labinstruct.report.rollouts_page import write_rollouts_page
from labinstruct.report.run_figures import prepare_figures
from labinstruct.report.run_report import background_of, with_its_round, write_run_report
from labinstruct.runs.folder import RunFolder
from labinstruct.runs.rollouts import MAX_GROUPS, KeptRollouts, refuse_groups
from labinstruct.schema import split_commas


def run(
    results: tuple[str, ...],
    /,
    *,
    out: Path | None = None,
    figures: bool = False,
    tasks: str | None = None,
    groups: int | None = None,
    published: bool = False,
    data: Path | None = None,
    videos: Path | None = None,
    level: LevelFlag = None,
) -> int:
    """Write an HTML page that works offline, with tables, charts, videos and their verdicts.

    Args:
        results: One run, or any results that `leaderboard` accepts.
            A run's page compares its best round on the dev set with its base model.
            Two results are compared task by task. The curves of several runs are overlaid.
            RUN/rollouts, or a folder in it, shows groups of training videos with their advantages.
        out: The HTML file to write.
            For a single run or evaluation, the default is report.html in its folder.
            Otherwise, the default is report.html in the current folder.
            With --level, the default name is report-L1.html or report-L2.html.
            Videos from outside the page's folder are copied into it.
        figures: Also write the curves and strips of frames as PDF and PNG, beside the page.
        tasks: The tasks of the strips, or of the rollouts to show: their ids, or the numbers at
            their starts, separated by commas. By default, the strips show each level's median task.
        groups: Show only this many groups of rollouts, spread over the run. The default is all.
        published: Add the published scores of the paper's eight models.
        data: The data folder with the tasks. Only folders of verdicts and ratings.json need it.
        videos: The videos that belong to folders of verdicts or to ratings.
            Give one folder, or a folder with a subfolder for each model.
        level: Use only the tasks of this level: L1 or L2.
    """
    if not results:
        raise InputError("Give the evaluations or the run to report on.")
    reader, names = Reader(data, level), split_commas(tasks or "")
    if rollouts := next(filter(None, map(KeptRollouts.parse, results)), None):
        if len(results) > 1 or figures or published:
            raise InputError(
                "Rollouts get a page of their own. Leave out other results, --figures and "
                "--published."
            )
        selection = rollouts.choose(
            reader, MAX_GROUPS if groups is None else groups, names, "--tasks"
        )
        page = _page(out or rollouts.root, None, level)
        with _locked_briefly(page.parent):
            write_rollouts_page(page, f"{rollouts.run.path.resolve().name}: rollouts", selection)
        print(page)
        return 0

    refuse_groups(groups)
    if names and not figures:
        raise InputError("--tasks chooses the tasks of a figure. Add --figures.")
    rows = open_rows(results, reader, videos)
    curves = Curves(rows, reader)
    write_figures = prepare_figures(rows, curves, names, reader) if figures else None
    is_one_folder = len(results) == 1 and RowReference.parse(results[0]).is_plain
    home = Path(results[0]) if is_one_folder else None
    page = _page(out, home, level)
    with _locked_briefly(page.parent):
        if home and RunFolder(home).record():
            write_run_report(RunFolder(home), page, reader, published)
        else:
            title, rows = ", ".join(row.name for row in rows), list(map(with_its_round, rows))
            write_report(page, title, rows, curves.charts, published, background_of(rows))
        files = [page, *write_figures(page)] if write_figures else [page]
    print(*files, sep="\n")
    return 0


def _page(out: Path | None, home: Path | None, level: str | None) -> Path:
    """Return the file to write. `home` is the folder of the results, if they have only one."""
    page = Path(f"report-{Level(level)}.html" if level else REPORT)
    if out:
        page = out if out.suffix.lower() in (".html", ".htm") else out / REPORT
    elif home and (owner_of(home) or (home / REPORT).exists()):
        page = home / page
    is_own = home and not level and home.resolve() == page.parent.resolve()
    refuse_other_page(page, owner_of(page.parent) if is_own else None)
    return page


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
