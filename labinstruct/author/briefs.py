"""What a person gives for one task: a cut of a video, or a photo and an instruction."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from labinstruct.benchmark.folder import PICTURE_SUFFIXES
from labinstruct.benchmark.sources import VIDEO_SUFFIXES
from labinstruct.benchmark.task import Level
from labinstruct.errors import InputError, Problems
from labinstruct.files import read_text
from labinstruct.schema import Record, fold
from labinstruct.sheets import UNHEADED, read_records, seconds
from labinstruct.video.cutting import duration
from labinstruct.video.decoding import END_SLACK_SECONDS, VideoError

MAX_BRIEFS = 20_000
MAX_CUT_SECONDS = 300
MAX_TEXT_LENGTH = 5000
MAX_NAME_LENGTH = 60
COLUMNS = ("file", "start", "end", "level", "discipline", "note", "instruction", "url", "source")
TIME_HEADING = re.compile(r"(start|end)_?(?:time)?_?[(\[]?(?:s|secs?|seconds)?[)\]]?")
LEVEL = re.compile(r"(?:l|level)?_?([12])")


class Brief(Record):
    id: str
    source: str
    """Tasks of one source stay in one split."""
    file: Path
    cut: tuple[float, float] | None = None
    """Without one, a video is taken whole."""
    level: Level | None = None
    discipline: str = ""
    note: str = ""
    instruction: str = ""
    """A person's, which is used as it stands."""
    url: str = ""
    parent: str = ""
    """For a proposed procedure, the task whose bench it uses."""

    @property
    def has_clip(self) -> bool:
        return not (self.parent or _is_photo(self.file))


def read_briefs(inputs: Sequence[Path], level: str = "", discipline: str = "") -> list[Brief]:
    """From tables and folders. `level` and `discipline` are for what does not state its own."""
    defaults = {"level": _level(level, "--level") or "", "discipline": discipline}
    problems, length_of = Problems(), cache(_length)
    briefs: dict[str, tuple[str, Brief]] = {}
    photo_uses: dict[Path, Iterator[int]] = defaultdict(lambda: count(1))
    rows = [row for path in inputs for row in (_in_folder if path.is_dir() else _in_table)(path)]
    if len(rows) > MAX_BRIEFS:
        raise InputError(f"There are {len(rows):,} cuts. The limit is {MAX_BRIEFS:,}.")
    for where, home, cells in rows:
        with problems.collect():
            brief = _brief(where, home, defaults | {k: v for k, v in cells.items() if v})
            if brief.has_clip:
                _check_length(where, brief, length_of(brief.file))
            elif (use := next(photo_uses[brief.file])) > 1:  # a bench may have many instructions
                brief = brief.model_copy(update={"id": f"{brief.id}.{use}"})
            if earlier := briefs.get(brief.id.casefold()):
                raise InputError(f"{where} and {earlier[0]} would both be {brief.id}. Drop one.")
            briefs[brief.id.casefold()] = where, brief
    problems.raise_if_any()
    return [brief for _, brief in briefs.values()]


def _in_table(path: Path) -> Iterator[tuple[str, Path, dict[str, str]]]:
    if path.suffix.lower() in (*VIDEO_SUFFIXES, *PICTURE_SUFFIXES, ".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is neither a CSV file nor a folder. Name one of those.")
    if not (records := read_records(path, ["file"], once=COLUMNS)):
        raise InputError(f"{path} has no row below its header.")
    for line, record in records.items():
        where = f"{path}, line {line}"
        cells = {m[1] if (m := TIME_HEADING.fullmatch(k)) else k: v for k, v in record.items()}
        if cells.get(UNHEADED):
            raise InputError(
                f"{where}: {cells[UNHEADED]!r} is under no heading. Put quotes around a cell that "
                "holds a comma, or separate the cells with semicolons."
            )
        # Times under another heading would be passed over, and the whole video taken.
        unknown = [key for key, value in cells.items() if value and key not in COLUMNS]
        if unknown and not {"start", "end"} <= cells.keys():
            raise InputError(f"{path}: {unknown[0]} is no column. Use {', '.join(COLUMNS)}.")
        yield where, path.parent, cells


def _in_folder(folder: Path) -> Iterator[tuple[str, Path, dict[str, str]]]:
    """Each video is a clip. A picture is a task if a text file of its name lies beside it."""
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")))
    files = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    texts = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    clips = {path.with_suffix("") for path in files if path.suffix.lower() in VIDEO_SUFFIXES}
    photos = {path for path in files if _is_photo(path) and path.with_suffix("") not in clips}
    if not (clips or photos):
        raise InputError(f"{folder} holds no video or photo.")
    for path in files:
        if path.suffix.lower() in VIDEO_SUFFIXES or path in photos:
            text = texts.get(path.with_suffix(""))
            cells = {"file": str(path), "instruction": read_text(folder / text) if text else ""}
            yield str(folder / path), folder, cells


def _brief(where: str, home: Path, cells: dict[str, str]) -> Brief:
    written = Path(cells.get("file", "").replace("\\", "/"))
    if any(len(cells.get(column, "")) > MAX_TEXT_LENGTH for column in COLUMNS):
        raise InputError(f"{where}: a cell is over the limit of {MAX_TEXT_LENGTH:,} characters.")
    if not (file := home / written.expanduser()).is_file():
        raise InputError(f"{where}: there is no file {file}. Paths start at the table's folder.")
    cut = _cut(where, cells.get("start", ""), cells.get("end", ""))
    instruction = " ".join(cells.get("instruction", "").split())
    if _is_photo(file) and (cut or not instruction):
        raise InputError(
            f"{where}: a photo needs an instruction, and no times. Write it in the table's "
            f"instruction column or, in a folder, in {file.stem}.txt."
        )
    name = _name("_".join(written.with_suffix("").parts[-2:]))
    return Brief(
        id=f"{name}_{cut[0]:.10g}-{cut[1]:.10g}" if cut else name,
        source=_name(cells.get("source", name)),
        file=file.resolve(),
        cut=cut,
        level=_level(cells["level"], where),
        discipline=fold(cells["discipline"]),
        note=" ".join(cells.get("note", "").split()),
        instruction=instruction,
        url=cells.get("url", ""),
    )


def _cut(where: str, first: str, second: str) -> tuple[float, float] | None:
    if not (first or second):
        return None
    start, end = seconds(first), seconds(second)
    if start is None or end is None or end <= start:
        raise InputError(
            f"{where}: {first!r} to {second!r} is no cut. Write a start and a later end, "
            "as 83.5, 1:23.5 or 00:01:23,5."
        )
    return round(start, 3), round(end, 3)


def _check_length(where: str, brief: Brief, length: float) -> None:
    start, end = brief.cut or (0, length)
    if length and (start >= length or end > length + END_SLACK_SECONDS):
        raise InputError(
            f"{where}: the cut from {start:g} to {end:g} s is outside {brief.file.name}, which "
            f"lasts {length:.1f} s. Correct the times."
        )
    if end - start > MAX_CUT_SECONDS:
        raise InputError(
            f"{where}: {end - start:.0f} s is over the limit of {MAX_CUT_SECONDS} s for one task. "
            "Give a start and an end in a table."
        )


def _length(video: Path) -> float:
    with suppress(VideoError):  # a broken video fails its own tasks, and no others
        return duration(video)
    return 0


def _level(written: str, where: str) -> Level | None:
    if not (found := LEVEL.fullmatch(fold(written))) and written:
        raise InputError(f"{where}: the level is {written!r}. Use L1 or L2.")
    return Level(f"L{found[1]}") if found else None


def _name(written: str) -> str:
    return re.sub(r"[^\w-]+", "_", written)[-MAX_NAME_LENGTH:].strip("_-") or "task"


def _is_photo(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES
