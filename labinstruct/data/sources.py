"""The source videos of a data folder, and the start and end of each task in them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path

from labinstruct.data.addresses import BILIBILI, Address
from labinstruct.data.addresses import VIDEO_SUFFIXES as VIDEO_SUFFIXES
from labinstruct.data.groups import source_name, source_of
from labinstruct.data.source_files import SourceFiles, place_files
from labinstruct.data.task import Level, Task
from labinstruct.errors import InputError
from labinstruct.schema import fold
from labinstruct.sheets import Row, read_records, read_rows, seconds

SOURCE_LIST = "video_sources.csv"
VIDEOS = "source_videos"
ANNOTATIONS = "source_annotations"


@dataclass(frozen=True)
class Cut:
    task: Task
    start: float
    end: float


@dataclass(frozen=True)
class Source:
    id: str
    folder: Path
    """The data folder."""
    url: str
    note: str
    """For a video in a research data set, its path there."""
    tasks: list[Task]
    """The tasks that come from this video, sorted by their numbers."""
    video: Path | None = None
    """The file that the user has collected."""

    @property
    def file_name(self) -> str:
        return f"{VIDEOS}/{self.id}.mp4"

    @property
    def download_url(self) -> str | None:
        """The address at which a downloader gets just this video. One in a data set has none."""
        address = Address.of(self.url, self.note)
        if address.file or not re.fullmatch(r"https?://\S+", self.url, re.IGNORECASE):
            return None
        # Without the number of its part, yt-dlp would download all parts of a Bilibili video.
        if found := BILIBILI.search(self.url):
            return f"https://www.bilibili.com/video/{found[0]}?{address.location.partition('?')[2]}"
        return self.url

    @property
    def annotation(self) -> Path | None:
        files = sorted((self.folder / ANNOTATIONS).glob("*.[tT][xX][tT]"), reverse=True)
        return next((file for file in files if source_name(file.stem.strip()) == self.id), None)

    @property
    def is_missing(self) -> bool:
        """Whether the video is still needed. It may be deleted once all its tasks are cut."""
        prepared = self.tasks and all(task.first_frame.is_file() for task in self.tasks)
        return not (self.video or prepared)

    def cuts(self) -> list[Cut]:
        """An annotation file has no task ids: its rows belong to the source's tasks, in order."""
        if not (path := self.annotation):
            raise InputError(
                f"{self.folder / ANNOTATIONS / self.id}.txt is missing. It holds the start and end "
                "of each clip. Copy it from the official data."
            )
        rows = list(dropwhile(_is_header, read_rows(path, width=3)))
        if len(rows) != len(self.tasks):
            raise InputError(
                f"{path} has {len(rows)} cuts, and specs/ has {len(self.tasks)} tasks of source "
                f"{self.id}. Cuts are matched to tasks by their order, so add the missing ones."
            )
        return [_cut(path, row, task) for row, task in zip(rows, self.tasks, strict=True)]


def read_source_list(folder: Path) -> dict[int, dict[str, str]]:
    return read_records(folder / SOURCE_LIST, ["source_video_id", "source_url"], ["note"])


def load_sources(folder: Path, tasks: Sequence[Task]) -> list[Source]:
    by_source = defaultdict(list)
    for task in sorted(tasks, key=lambda task: (len(task.id.split("_")[0]), task.id)):
        by_source[source_of(task)].append(task)
    sources: dict[str, Source] = {}
    for line, row in read_source_list(folder).items():
        name = source_name(row.get("source_video_id", ""))
        if not name or name in sources or not row.get("source_url"):
            raise InputError(
                f"{folder / SOURCE_LIST}, line {line}: each row needs a unique source_video_id and "
                "a source_url."
            )
        sources[name] = Source(
            name, folder, row["source_url"], row.get("note", ""), by_source[name]
        )
    if unlisted := sorted(by_source.keys() - sources.keys()):
        raise InputError(
            f"{folder / SOURCE_LIST} has no row for source {', '.join(unlisted)}. Add it."
        )
    videos = files_of(folder, list(sources.values())).videos
    return [replace(source, video=videos.get(source.id)) for source in sources.values()]


def files_of(folder: Path, sources: Sequence[Source]) -> SourceFiles:
    return place_files(folder / VIDEOS, {s.id: (s.url, s.note) for s in sources})


def _is_header(row: Row) -> bool:
    """A row with one valid time is not a header, so a mistake in its other time is reported."""
    return all(seconds(cell) is None for cell in row.cells)


def _cut(path: Path, row: Row, task: Task) -> Cut:
    first, second, level = [*row.cells, "", ""][:3]
    start, end = seconds(first), seconds(second)
    if start is None or end is None or end <= start or fold(level) not in map(fold, Level):
        raise InputError(
            f"{path}, line {row.line}: {', '.join(row.cells)!r} is not a valid cut. Write the "
            "start, a later end and the level, as in 12.5,16,L1."
        )
    if Level(level) is not task.level:
        raise InputError(
            f"{path}, line {row.line}: the cut is {level}, but its task, {task.id}, is "
            f"{task.level}. Rows must be in the order of the tasks' numbers."
        )
    return Cut(task, start, end)
