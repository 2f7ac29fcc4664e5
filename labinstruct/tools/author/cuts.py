"""Make a table of cuts from long recordings, or from the annotations of FineBio or ExpVid."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from labinstruct.data.sources import VIDEO_SUFFIXES
from labinstruct.errors import InputError
from labinstruct.files import digest, read_text, write_bytes, write_text
from labinstruct.progress import printable, track
from labinstruct.reward.verdicts import Failure
from labinstruct.sheets import read_records, seconds
from labinstruct.tools.author.documents import MAX_STEP_SECONDS, MIN_STEP_SECONDS, level_by_length
from labinstruct.tools.author.inputs import files_in
from labinstruct.tools.author.known_sources import FINEBIO_TRIAL, why_held_out
from labinstruct.tools.author.models import open_models, thread_pool
from labinstruct.tools.author.provenance import locked
from labinstruct.tools.author.recordings import (
    MAX_RECORDING_SECONDS,
    find_shots,
    frame_each_second,
    request_steps,
    windows_of,
)
from labinstruct.tools.author.settings import Endpoint
from labinstruct.tools.author.tables import read_json_lines
from labinstruct.tools.author.writer import DraftFailed
from labinstruct.video.cutting import duration
from labinstruct.video.decoding import VideoError

FINEBIO_COLUMNS = ("start_sec", "end_sec", "task", "verb")
FINEBIO_OBJECTS = ("manipulated_object", "affected_object")


@dataclass(frozen=True)
class Cut:
    """A row of the table."""

    file: Path
    start: float | None = None
    end: float | None = None
    level: str = ""
    discipline: str = ""
    note: str = ""
    source: str = ""


@dataclass
class CutTable:
    path: Path
    cuts: list[Cut] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.path.exists():
            written = read_text(self._digest_file).split() if self._digest_file.exists() else []
            if digest(self.path.read_bytes()) not in written:
                raise InputError(
                    f"{self.path} was edited, and would be overwritten. Rename it or delete it."
                )

    def recordings_in(self, paths: Sequence[Path]) -> dict[Path, float]:
        """The length of each usable video among these files and folders."""
        lengths = {}
        for video in filter(self._is_allowed, _videos_in(paths)):
            try:
                if (length := duration(video)) > MAX_RECORDING_SECONDS:
                    raise VideoError(
                        f"it is over the limit of {MAX_RECORDING_SECONDS // 3600} hours"
                    )
                lengths[video] = length
            except VideoError as error:
                self.failed[str(video)] = str(error)
        return lengths

    def add_recordings(self, videos: Sequence[Path], settings: Endpoint, attempts: int) -> None:
        out = self.path.parent
        settings.check()
        with (
            locked(out),
            open_models(settings, out, attempts) as models,
            thread_pool(settings.concurrency, models) as pool,
        ):
            for video in videos:
                try:
                    frames = frame_each_second(video)
                    shots = find_shots(video, settings.cache_folder(out))
                except VideoError as error:
                    self.failed[str(video)] = str(error)
                    continue
                windows = windows_of(shots, len(frames))
                work = {w: pool.submit(request_steps, models.writer, frames, w) for w in windows}
                for window, steps in track(work.items(), printable(video.name)):
                    try:
                        self.cuts += [_cut(video, s.first, s.last, s.work) for s in steps.result()]
                    except DraftFailed as error:
                        where = f"{video}, {window.start} to {window.stop} s"
                        self.failed[where] = Failure.of(error).reason

    def add_finebio(self, folders: Sequence[Path]) -> None:
        """A trial has the annotation P01_01_01.txt and the first-person video P01_01_01.mp4."""
        files = [f for f in _files_in(folders) if FINEBIO_TRIAL.fullmatch(f.stem.upper())]
        videos = {f.stem.upper(): f for f in files if f.suffix.lower() in VIDEO_SUFFIXES}
        if not (annotations := {f.stem.upper(): f for f in files if f.suffix.lower() == ".txt"}):
            raise InputError(
                "The inputs hold no annotation of FineBio, such as P01_01_01.txt. Name the "
                "folders that hold its action annotations and its first-person videos."
            )
        for trial, annotation in annotations.items():
            if not self._is_allowed(annotation):
                continue
            try:
                if trial not in videos:
                    raise InputError(f"its video {trial}.mp4 is not among the inputs.")
                self.cuts += list(_finebio_cuts(annotation, videos[trial]))
            except InputError as error:
                self.failed[str(annotation)] = str(error)

    def add_expvid(self, folders: Sequence[Path]) -> None:
        """Only the clips of ExpVid's first level are short enough. Several questions share one."""
        clips: dict[Path, str] = {}
        for folder in folders:
            if not (tables := sorted(folder.glob("annotations/level1/[!.]*.jsonl"))):
                raise InputError(
                    f"{folder} has no annotations/level1/*.jsonl. Name your download of ExpVid."
                )
            for table in tables:
                for place, row in read_json_lines(table):
                    if isinstance(row, dict) and isinstance(row.get("video_path"), str):
                        clip = folder.absolute() / row["video_path"]
                        clips[clip] = clips.get(clip) or str(row.get("asr_caption") or "")
                    else:
                        reason = "it has no video_path." if isinstance(row, dict) else str(row)
                        self.failed[f"{table}, {place}"] = reason
        for clip in filter(self._is_allowed, sorted(clips)):
            if clip.is_file():
                self.cuts.append(Cut(clip, note=clips[clip], source=f"expvid_{clip.parent.name}"))
            else:
                self.failed[str(clip)] = "no such file."

    def save(self) -> None:
        writer = csv.DictWriter(text := io.StringIO(), [column.name for column in fields(Cut)])
        writer.writeheader()
        for cut in self.cuts:
            # A spreadsheet would run a note that begins like a formula.
            note = re.sub(r"^\s*-(?=\d)", "\N{MINUS SIGN}", printable(cut.note)).lstrip("=+-@ ")
            writer.writerow(asdict(cut) | {"note": note})
        data = text.getvalue().encode("utf-8-sig", "replace")  # Excel needs the byte-order mark
        earlier = digest(self.path.read_bytes()) if self.path.exists() else ""
        write_text(self._digest_file, f"{earlier} {digest(data)}")
        write_bytes(self.path, data)

    @property
    def _digest_file(self) -> Path:
        """It tells the table as it was written from one that the user has edited."""
        return self.path.with_name(f".{self.path.name}.digest")

    def _is_allowed(self, file: Path) -> bool:
        if reason := why_held_out(file):
            self.dropped[str(file)] = reason
        return not reason


def _finebio_cuts(annotation: Path, video: Path) -> Iterator[Cut]:
    """One cut for each step of the protocol. A long step is divided where an operation ends."""
    steps, operations = [], []
    for line, row in read_records(annotation, FINEBIO_COLUMNS, FINEBIO_OBJECTS).items():
        start, end = seconds(row["start_sec"]), seconds(row["end_sec"])
        if start is None or end is None:
            raise InputError(f"line {line}: start_sec and end_sec must be times in seconds.")
        if row["task"]:
            steps.append((start, end, row["task"]))
        if row["verb"]:
            objects = [row[key] for key in FINEBIO_OBJECTS if row.get(key, "") not in ("", "none")]
            operations.append((start, end, f"{row['verb']} {' / '.join(objects)}"))

    for start, end, name in sorted(steps):
        while end - start >= MIN_STEP_SECONDS:
            edges = (end, *(stop for _, stop, _ in operations))
            latest = min(end, start + MAX_STEP_SECONDS)
            stop = max(
                (e for e in edges if start + MIN_STEP_SECONDS <= e <= latest), default=latest
            )
            done = [words for first, _, words in sorted(operations) if start <= first < stop]
            if done:
                note = f"{name}: {'; '.join(done)}".replace("_", " ")
                yield _cut(video, start, stop, note, "biology")
            start = stop


def _cut(video: Path, start: float, end: float, note: str, discipline: str = "") -> Cut:
    level = level_by_length(end - start)
    return Cut(video, round(start, 3), round(end, 3), level, discipline, note)


def _files_in(paths: Sequence[Path]) -> Iterator[Path]:
    for path in map(Path.absolute, paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        yield from (path / file for file in files_in(path)) if path.is_dir() else [path]


def _videos_in(paths: Sequence[Path]) -> list[Path]:
    if not (videos := [f for f in _files_in(paths) if f.suffix.lower() in VIDEO_SUFFIXES]):
        raise InputError(
            f"The inputs hold no video of the types {' '.join(VIDEO_SUFFIXES)}. Check the paths."
        )
    return list(dict.fromkeys(videos))
