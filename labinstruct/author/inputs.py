"""Read the user's inputs. Each task starts from a video segment, or a photo and an instruction."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import TypeAlias

from labinstruct.benchmark.folder import PICTURE_SUFFIXES, short_list
from labinstruct.benchmark.sources import VIDEO_SUFFIXES
from labinstruct.benchmark.task import Level
from labinstruct.errors import InputError, Problems
from labinstruct.files import read_text
from labinstruct.schema import Record, fold
from labinstruct.sheets import NO_HEADING, read_records, seconds
from labinstruct.video.cutting import duration
from labinstruct.video.decoding import END_SLACK_SECONDS, VideoError

logger = logging.getLogger(__name__)

MAX_TASKS = 20_000
MAX_CUT_SECONDS = 300
MAX_TEXT_LENGTH = 5000
MAX_NAME_LENGTH = 60
COLUMNS = ("file", "start", "end", "level", "discipline", "note", "instruction", "url", "source")
IN_SECONDS = r"_?(?:time)?_?[(\[]?(?:s|secs?|seconds)?[)\]]?"
ALIASES = {
    "file": "file(?:_?name|_?path)?",
    "start": f"start{IN_SECONDS}",
    "end": f"end{IN_SECONDS}",
    "source": "source(?:_video(?:_id)?)?",
}
MEDIA_SUFFIXES = (*VIDEO_SUFFIXES, *PICTURE_SUFFIXES)
LEVEL = re.compile(r"(?:l|level)?_?([12])")

InputRow: TypeAlias = tuple[str, Path, dict[str, str]]
"""The row's location for messages, the folder that its paths start from, and its cells."""


class TaskInput(Record):
    """What the user gave for one task. The field names are stored in the provenance files."""

    id: str
    source: str
    """The name of the recording. All tasks of one source go to the same split."""
    file: Path
    cut: tuple[float, float] | None = None
    """The start and end in seconds. None means the whole video."""
    level: Level | None = None
    discipline: str = ""
    note: str = ""
    instruction: str = ""
    """An instruction that the user wrote. It is used unchanged."""
    url: str = ""
    parent: str = ""
    """For a procedure that the model proposed, the id of the task whose first frame it uses."""

    @property
    def has_clip(self) -> bool:
        return not (self.parent or _is_photo(self.file))


def read_inputs(paths: Sequence[Path], level: str = "", discipline: str = "") -> list[TaskInput]:
    """Read CSV files and folders. `level` and `discipline` are defaults for rows without them."""
    defaults = {"level": _parse_level(level, "--level") or "", "discipline": discipline}
    problems, length_of = Problems(), cache(_video_seconds)
    by_id: dict[str, tuple[str, TaskInput]] = {}
    photo_uses: dict[Path, Iterator[int]] = defaultdict(lambda: count(1))
    rows: list[InputRow] = []
    for path in paths:
        rows += _folder_rows(path) if path.is_dir() else _table_rows(path)
    if len(rows) > MAX_TASKS:
        raise InputError(
            f"The inputs list {len(rows):,} tasks, and the limit is {MAX_TASKS:,}. "
            "Divide them between several --out folders."
        )
    for where, base, cells in rows:
        with problems.collect():
            task_input = _parse_row(where, base, defaults | {k: v for k, v in cells.items() if v})
            if task_input.has_clip:
                _check_length(where, task_input, length_of(task_input.file))
            elif (use := next(photo_uses[task_input.file])) > 1:  # one photo may have many tasks
                task_input = task_input.model_copy(update={"id": f"{task_input.id}.{use}"})
            if earlier := by_id.get(task_input.id.casefold()):
                raise InputError(
                    f"{where} and {earlier[0]} would both be {task_input.id}, but each task "
                    "needs its own id. Remove one of them."
                )
            by_id[task_input.id.casefold()] = where, task_input
    problems.raise_if_any()
    return [task_input for _, task_input in by_id.values()]


def _table_rows(path: Path) -> Iterator[InputRow]:
    if path.suffix.lower() in (*MEDIA_SUFFIXES, ".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is not a CSV file or a folder. Pass one of those instead.")
    if not (records := read_records(path, COLUMNS[:1], COLUMNS[1:], ALIASES)):
        raise InputError(f"{path} has no row below its header. Add one row for each task.")
    for line, cells in records.items():
        where = f"{path}, line {line}"
        if cells[NO_HEADING]:
            raise InputError(
                f"{where}: {cells[NO_HEADING]!r} is in a column without a heading. Put quotes "
                "around a cell that contains a comma, or separate the cells with semicolons."
            )
        yield where, path.parent, cells
    _name_unknown_columns(path, [*records.values()])


def _name_unknown_columns(path: Path, records: Sequence[dict[str, str]]) -> None:
    filled = dict.fromkeys(name for cells in records for name, cell in cells.items() if cell)
    if not (unknown := [name for name in filled if name not in COLUMNS]):
        return
    # Times under an unknown heading would be ignored, and the whole video would be used.
    if not {"start", "end"} <= records[0].keys():
        raise InputError(f"{path}: {unknown[0]} is not a known column. Use {', '.join(COLUMNS)}.")
    logger.warning(
        f"{path}: these columns are not used: {', '.join(unknown)}. "
        f"The known columns are {', '.join(COLUMNS)}."
    )


def _folder_rows(folder: Path) -> list[InputRow]:
    """One row for each video or photo. A .txt file of the same name holds its instruction."""
    entries = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or path.is_file())
    paths = (path.relative_to(folder) for path in entries)
    files = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    texts = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    clips = {path.with_suffix("") for path in files if path.suffix.lower() in VIDEO_SUFFIXES}
    photos = {path for path in files if _is_photo(path) and path.with_suffix("") not in clips}
    rows, used = [], set()
    for path in files:
        if path.suffix.lower() in VIDEO_SUFFIXES or path in photos:
            text = texts.get(path.with_suffix(""))
            cells = {"file": str(path), "instruction": read_text(folder / text) if text else ""}
            rows.append((str(folder / path), folder, cells))
            used |= {path, text}
    if not rows:
        raise InputError(
            f"{folder} contains no video or photo of the types {' '.join(MEDIA_SUFFIXES)}. "
            "Check the path."
        )
    if unused := [str(path) for path in files if path not in used]:
        logger.warning(
            f"These files in {folder} are not used: {short_list(unused)}. The inputs are videos, "
            "photos without a video of the same name, and the .txt files of their names."
        )
    return rows


def _parse_row(where: str, base: Path, cells: dict[str, str]) -> TaskInput:
    written = Path(cells.get("file", "").replace("\\", "/"))
    if any(len(cells.get(column, "")) > MAX_TEXT_LENGTH for column in COLUMNS):
        raise InputError(
            f"{where}: a cell is over the limit of {MAX_TEXT_LENGTH:,} characters. Shorten it."
        )
    if not (file := base / written.expanduser()).is_file():
        raise InputError(
            f"{where}: there is no file {file}. Write the path relative to the CSV file's folder."
        )
    cut = _parse_cut(where, cells.get("start", ""), cells.get("end", ""))
    instruction = " ".join(cells.get("instruction", "").split())
    if _is_photo(file) and (cut or not instruction):
        raise InputError(
            f"{where}: a photo needs an instruction, and cannot have a start or an end. Write the "
            f"instruction in the CSV file's instruction column or, in a folder, in {file.stem}.txt."
        )
    name = _safe_name("_".join(written.with_suffix("").parts[-2:]))
    return TaskInput(
        id=f"{name}_{cut[0]:.10g}-{cut[1]:.10g}" if cut else name,
        source=_safe_name(cells.get("source", name)),
        file=file.resolve(),
        cut=cut,
        level=_parse_level(cells["level"], where),
        discipline=fold(cells["discipline"]),
        note=" ".join(cells.get("note", "").split()),
        instruction=instruction,
        url=cells.get("url", ""),
    )


def _parse_cut(where: str, first: str, second: str) -> tuple[float, float] | None:
    if not (first or second):
        return None
    start, end = seconds(first), seconds(second)
    if start is None or end is None or end <= start:
        raise InputError(
            f"{where}: {first!r} to {second!r} is not a valid time range. Write a start and a "
            "later end, in a form such as 83.5, 1:23.5 or 00:01:23,5."
        )
    return round(start, 3), round(end, 3)


def _check_length(where: str, task_input: TaskInput, length: float) -> None:
    start, end = task_input.cut or (0, length)
    if length and (start >= length or end > length + END_SLACK_SECONDS):
        raise InputError(
            f"{where}: the cut from {start:g} to {end:g} s is outside {task_input.file.name}, "
            f"which lasts {length:.1f} s. Correct the times."
        )
    if end - start > MAX_CUT_SECONDS:
        raise InputError(
            f"{where}: the clip lasts {end - start:.0f} s, and the limit for one task is "
            f"{MAX_CUT_SECONDS} s. Choose a shorter part with start and end in a CSV file."
        )


def _video_seconds(video: Path) -> float:
    with suppress(VideoError):  # a broken video is reported later, for its own tasks only
        return duration(video)
    return 0


def _parse_level(written: str, where: str) -> Level | None:
    if not (found := LEVEL.fullmatch(fold(written))) and written:
        raise InputError(f"{where}: the level is {written!r}. Use L1 or L2.")
    return Level(f"L{found[1]}") if found else None


def _safe_name(written: str) -> str:
    return re.sub(r"[^\w-]+", "_", written)[-MAX_NAME_LENGTH:].strip("_-") or "task"


def _is_photo(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES
