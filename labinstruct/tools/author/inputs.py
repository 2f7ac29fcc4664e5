"""Read the user's inputs. Each task starts from a video segment, or a photo and an instruction."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from labinstruct.data.folder import PICTURE_SUFFIXES, ChecklistFile, short_list
from labinstruct.data.sources import VIDEO_SUFFIXES
from labinstruct.data.task import Level
from labinstruct.errors import InputError, Problems
from labinstruct.files import read_text
from labinstruct.schema import Record, fold
from labinstruct.sheets import seconds
from labinstruct.tools.author.documents import numbered_checklist
from labinstruct.tools.author.known_sources import why_held_out
from labinstruct.tools.author.tables import InputRow, TableReader, require_few_enough
from labinstruct.video.cutting import duration
from labinstruct.video.decoding import END_SLACK_SECONDS, VideoError

logger = logging.getLogger(__name__)

MAX_CUT_SECONDS = 300
MAX_TEXT_LENGTH = 5000
MAX_NAME_LENGTH = 60
MEDIA_SUFFIXES = (*VIDEO_SUFFIXES, *PICTURE_SUFFIXES)
LEVEL = re.compile(r"(?:l|level)?_?([12])")


class TaskInput(Record):
    """What the user gave for one task. The field names are stored in the provenance files."""

    id: str
    source: str
    """The name of the recording. All tasks of one source go to the same split."""
    source_stated: bool = False
    """Whether the table names the source. Otherwise it is only the name of the file."""
    file: Path
    cut: tuple[float, float] | None = None
    """The start and end in seconds. None means the whole video."""
    level: Level | None = None
    discipline: str = ""
    domain: str = ""
    note: str = ""
    instruction: str = ""
    """An instruction that the user wrote. It is used unchanged."""
    checklist: ChecklistFile | None = None
    """A checklist that came with the instruction. Such a task needs no model."""
    extra: dict[str, Any] = Field(default_factory=dict)
    """The table's other columns."""
    url: str = ""
    synthetic: bool = False
    """Whether an image model draws the first frame."""
    parent: str = ""
    """For a procedure that the model proposed, the id of the task whose first frame it uses."""

    @property
    def has_clip(self) -> bool:
        return not (self.parent or _is_photo(self.file))

    @property
    def is_bench(self) -> bool:
        """Whether the model invents this task's bench."""
        return self.synthetic and not self.parent

    @property
    def seconds(self) -> float:
        """The length of the clip."""
        start, end = self.cut or (0, _video_seconds(self.file))
        return end - start

    def proposed(self, name: str, level: Level, procedure: str) -> Self:
        """The input of another task with the same first frame."""
        own = {"id": f"{self.id}+{name}", "parent": self.id, "level": level, "note": procedure}
        return self.model_copy(update=own | {"instruction": "", "domain": "", "checklist": None})


@dataclass
class Inputs:
    tasks: list[TaskInput] = field(default_factory=list)
    bad_rows: dict[str, str] = field(default_factory=dict)
    """Why each row that is wrong cannot be used, by its location."""
    bad_instructions: set[str] = field(default_factory=set)
    """The instructions of those rows, whose drafts no other row may take."""
    held_out: dict[str, str] = field(default_factory=dict)
    """Why each file that is named like a source of the test set is left out, by its path."""

    def add(self, tasks: Sequence[TaskInput]) -> None:
        taken = {task.id.casefold(): task for task in self.tasks}
        if clash := next((taken[task.id] for task in tasks if task.id in taken), None):
            raise InputError(f"{clash.file} would have the id of another task. Rename the file.")
        self.tasks += tasks


def read_inputs(
    paths: Sequence[Path],
    level: Level | None = None,
    discipline: str = "",
    columns: str = "",
    media: Path = Path("media"),
    unused_columns: str = "",
) -> Inputs:
    """Read tables and folders. `level` and `discipline` are defaults for rows without them.

    Several rows may have one id, until `assign_ids` has numbered them.
    """
    defaults = {"level": level or "", "discipline": discipline}
    inputs, length_of = Inputs(), cache(_video_seconds)
    clips: dict[tuple[str, Path], tuple[str, TaskInput]] = {}
    for row in _all_rows(paths, TableReader(columns, media, unused_columns)):
        written = Path(row.cells.get("file", "").replace("\\", "/"))
        file = _located(row.base, written)
        stated = (row.original_path, row.cells.get("source", ""), row.cells.get("url", ""))
        if reason := why_held_out(file, row.base / written, *stated):
            inputs.held_out[row.original_path or str(file)] = reason
            continue
        try:
            task_input = _parse_row(row, written, file, defaults | row.cells)
            if task_input.has_clip:  # unlike a photo, it has only one task
                _check_length(task_input, length_of(file))
                where, first = clips.setdefault((task_input.id, file), (row.where, task_input))
                if first is not task_input:
                    reason = f"would both be {first.id}, but a clip has one task. Remove one."
                    if first != task_input and where not in inputs.bad_rows:
                        inputs.tasks.remove(first)  # its draft may be that of either row
                        inputs.bad_rows[where] = f"this row and {row.where} {reason}"
                    raise InputError(f"this row and {where} {reason}")
        except InputError as error:
            inputs.bad_rows.setdefault(row.where, str(error))
            inputs.bad_instructions.add(" ".join(row.cells.get("instruction", "").split()))
        else:
            inputs.tasks.append(task_input)
    if not inputs.tasks:
        problems = Problems()
        problems.messages = [f"{where}: {reason}" for where, reason in inputs.bad_rows.items()]
        problems.raise_if_any()
    return inputs


def times_in_id(cut: tuple[float, float] | None) -> str:
    return f"_{cut[0]:.10g}-{cut[1]:.10g}" if cut else ""


def files_in(folder: Path) -> list[Path]:
    """All files below a folder, as paths relative to it. Hidden files are left out."""
    entries = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or path.is_file())
    paths = (path.relative_to(folder) for path in entries)
    return [path for path in paths if not any(part.startswith(".") for part in path.parts)]


def _all_rows(paths: Sequence[Path], tables: TableReader) -> list[InputRow]:
    rows: list[InputRow] = []
    for path in paths:
        if path.suffix.lower() in (*MEDIA_SUFFIXES, ".xlsx", ".xls", ".ods", ".json"):
            raise InputError(
                f"{path} is not a folder, or a CSV, JSONL or parquet table. Pass one of those. "
                "To get a table of cuts for a long video, add --cuts-from video."
            )
        rows += _folder_rows(path) if path.is_dir() else tables.read(path)
        require_few_enough(len(rows))
    if tables.unmatched:
        raise InputError(
            f"--columns names {', '.join(sorted(tables.unmatched))}, but no table has such a "
            "column. Check its spelling."
        )
    return rows


def _folder_rows(folder: Path) -> list[InputRow]:
    """One row for each video or photo. A .txt file of the same name holds its instruction."""
    files = files_in(folder)
    texts = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    clips = {path.with_suffix("") for path in files if path.suffix.lower() in VIDEO_SUFFIXES}
    photos = {path for path in files if _is_photo(path) and path.with_suffix("") not in clips}
    rows, used = [], set()
    for path in files:
        if path.suffix.lower() in VIDEO_SUFFIXES or path in photos:
            text = texts.get(path.with_suffix(""))
            cells = {"file": str(path), "instruction": read_text(folder / text) if text else ""}
            rows.append(InputRow(str(folder / path), folder, cells))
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


def _located(base: Path, written: Path) -> Path:
    """Links are followed, except in a Hub cache, where the target has no suffix."""
    file = base / os.path.expanduser(written)  # noqa: PTH111 - pathlib's raises for "~x.mp4"
    with suppress(ValueError, RuntimeError):  # a null character or a loop is reported as missing
        target = file.resolve()
        return target if target.suffix else file.parent.resolve() / file.name
    return file


def _parse_row(row: InputRow, written: Path, file: Path, cells: Mapping[str, str]) -> TaskInput:
    if row.problem:
        raise InputError(row.problem)
    if any(len(cell) > MAX_TEXT_LENGTH for name, cell in cells.items() if name != "checklist"):
        raise InputError(f"a cell is over the limit of {MAX_TEXT_LENGTH:,} characters. Shorten it.")
    if not os.path.isfile(file):  # noqa: PTH113 - pathlib's raises for a name that is too long
        raise InputError(f"there is no file {file}. Write the path relative to the table's folder.")
    cut = _parse_cut(cells.get("start", ""), cells.get("end", ""))
    instruction = " ".join(cells.get("instruction", "").split())
    level = parse_level(cells["level"])
    if _is_photo(file) and (cut or not instruction):
        raise InputError(
            "a photo needs an instruction, and cannot have a start or an end. Write the "
            f"instruction in the table's instruction column or, in a folder, in {file.stem}.txt."
        )
    if "checklist" in cells and not (instruction and level):
        raise InputError(
            "a row with a checklist also needs an instruction and a level. Add them. "
            "--level gives the level of all rows that state none."
        )
    name = _safe_name("_".join(written.with_suffix("").parts[-2:]))
    return TaskInput(
        id=name + times_in_id(cut),
        source=_safe_name(unicodedata.normalize("NFC", cells.get("source", name))),
        source_stated="source" in cells,
        file=file,
        cut=cut,
        level=level,
        discipline=fold(cells["discipline"]),
        domain=cells.get("domain", ""),
        note=" ".join(cells.get("note", "").split()),
        instruction=instruction,
        checklist=_parse_checklist(cells["checklist"]) if "checklist" in cells else None,
        extra=row.extra,
        url=cells.get("url", ""),
    )


def _parse_cut(first: str, second: str) -> tuple[float, float] | None:
    if not (first or second):
        return None
    start, end = seconds(first), seconds(second)
    if start is None or end is None or end <= start:
        raise InputError(
            f"{first!r} to {second!r} is not a valid time range. Write a start and a later end, "
            "in a form such as 83.5, 1:23.5 or 00:01:23,5."
        )
    return round(start, 3), round(end, 3)


def _parse_checklist(cell: str) -> ChecklistFile:
    try:
        listed = json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the checklist is not valid JSON ({error}). Repair it.") from None
    document = listed if isinstance(listed, dict) else {"items": listed}
    if isinstance(document.get("question"), list):  # `datasets` stores a list for each key
        try:
            items = zip(*document.values(), strict=True)
            document = {"items": [dict(zip(document, item, strict=True)) for item in items]}
        except (TypeError, ValueError):
            raise InputError("the checklist's lists differ in length. Repair it.") from None
    return numbered_checklist(document, "the checklist", keep_ids=True)


def _check_length(task_input: TaskInput, length: float) -> None:
    start, end = task_input.cut or (0, length)
    if length and (start >= length or end > length + END_SLACK_SECONDS):
        raise InputError(
            f"the cut from {start:g} to {end:g} s is outside {task_input.file.name}, which lasts "
            f"{length:.1f} s. Correct the times."
        )
    if end - start > MAX_CUT_SECONDS:
        raise InputError(
            f"the clip lasts {end - start:.0f} s, and the limit for one task is {MAX_CUT_SECONDS} "
            "s. Choose a shorter part with start and end in a table, or use --cuts-from video."
        )


def _video_seconds(video: Path) -> float:
    with suppress(VideoError):  # a broken video is reported later, for its own tasks only
        return duration(video)
    return 0


def parse_level(written: str, name: str = "the level") -> Level | None:
    if not (found := LEVEL.fullmatch(fold(written))) and written:
        raise InputError(f"{name} is {written!r}. Use L1 or L2.")
    return Level(f"L{found[1]}") if found else None


def _safe_name(written: str) -> str:
    return re.sub(r"[^\w-]+", "_", written)[-MAX_NAME_LENGTH:].strip("_-") or "task"


def _is_photo(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES
