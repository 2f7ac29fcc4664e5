"""Write report.html, with tables, charts and videos. It needs only its own folder, no network."""

import base64
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from labinstruct.benchmark.task import Dimension, Task
from labinstruct.eval.analysis.comparison import Comparison, can_be_paired
from labinstruct.eval.analysis.leaderboard import leaderboard
from labinstruct.eval.causes import CAUSE_TITLES, causes_of, effect_of
from labinstruct.eval.entries import Entry
from labinstruct.eval.judging import find_video
from labinstruct.eval.report.charts import Chart
from labinstruct.eval.report.document import Document
from labinstruct.eval.report.pages import write_page
from labinstruct.eval.report.score_tables import (
    breakdown_tables,
    causes_table,
    items_table,
    metrics_table,
    notes_on,
)
from labinstruct.eval.samples import Sample, sample_folder
from labinstruct.eval.summary import VIEW_TITLES
from labinstruct.files import staged
from labinstruct.reward.scoring import missed


@dataclass(frozen=True)
class VideoCard:
    """One video on the page, with its caption."""

    model: str
    sample: Sample
    link: str | None

    @property
    def title(self) -> str:
        if self.sample.number == 1:
            return self.model
        return f"{self.model}, sample {self.sample.number}"

    @property
    def causes(self) -> list[str]:
        return causes_of(self.sample.answers) if self.sample.answers else ["unjudged"]

    @property
    def remark(self) -> str:
        causes = (cause for cause in self.causes if cause != "scored_zero")
        return self.sample.failure or ". ".join(CAUSE_TITLES[cause] for cause in causes)

    @property
    def missed_dimensions(self) -> list[str]:
        return [
            *dict.fromkeys(answer.item.dimension.name for answer in missed(self.sample.answers))
        ]


def write_report(
    page: Path,
    title: str,
    entries: Sequence[Entry],
    charts: Sequence[Chart] = (),
    published: bool = False,
) -> None:
    videos: dict[Task, list[VideoCard]] = defaultdict(list)
    tasks: dict[object, Task] = {}
    for index, entry in enumerate(entries, 1):
        for sample in entry.board.samples:
            task = tasks.setdefault((sample.task.id, sample.task.checklist), sample.task)
            videos[task].append(VideoCard(entry.name, sample, _link(page, entry, index, sample)))

    write_page(
        page,
        "report.html.jinja",
        title=title,
        entries=entries,
        document=_tables(entries, published),
        charts=[(c, base64.b64encode(c.svg()).decode()) for c in charts if any(c.lines.values())],
        videos=videos,
        views=VIEW_TITLES,
        dimensions=[(dimension.name, dimension.value) for dimension in Dimension],
        models=[(entry.name, entry.name) for entry in entries],
        causes=CAUSE_TITLES | {"unjudged": "Unjudged"},
        effect_of=effect_of,
    )


def _tables(entries: Sequence[Entry], published: bool) -> Document:
    """Show one model's scores, a paired comparison of two models, or a leaderboard of more."""
    boards = {entry.name: entry.board for entry in entries}
    pair = Comparison(*entries) if len(entries) == 2 and can_be_paired(*entries) else None
    if published or (len(entries) > 1 and not pair):
        ranking = leaderboard(entries, published)
        tables, notes = list(ranking.tables), ranking.notes
    else:
        tables = [metrics_table(name, board.views) for name, board in boards.items()]
        notes = pair.notes if pair else notes_on(list(boards.values()))
    if pair:
        tables.append(pair.differences_table())
    tables += [causes_table(boards), *breakdown_tables(boards)]
    tables += [items_table(board, f"{name}: items by dimension") for name, board in boards.items()]
    subset = any(board.is_subset for board in boards.values())
    contaminated = any(board.is_contaminated for board in boards.values())
    return Document(None, [], tables, notes, subset, contaminated)


def _link(page: Path, entry: Entry, index: int, sample: Sample) -> str | None:
    """Return the video's path relative to the page.

    A video outside the page's folder is first copied into it, so that users can send the folder.
    """
    if not entry.videos:
        return None
    video = find_video(sample_folder(entry.videos, sample.number), sample.task)
    if not video.is_file():
        return None
    home, video = page.parent.resolve(), video.parent.resolve() / video.name
    if not video.is_relative_to(home):
        copy = home / f"{page.stem}_videos" / str(index) / (sample.name + video.suffix)
        with staged(copy) as stage:
            shutil.copyfile(video, stage)
        video = copy
    return video.relative_to(home).as_posix()
