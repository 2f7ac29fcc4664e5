"""Read a CSV, JSONL or parquet table, and find our columns under the names that people use."""

import io
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TypeAlias

from PIL import Image

from labinstruct.errors import InputError
from labinstruct.files import digest, read_text, unique_keys, write_bytes
from labinstruct.schema import fold, split_commas
from labinstruct.sheets import read_rows
from labinstruct.tools.author.parquet import ParquetTable

logger = logging.getLogger(__name__)

MAX_TASKS = 20_000
MAX_TITLE_ROWS = 100
IN_SECONDS = r"_?(?:time)?_?[(\[]?(?:s|secs?|seconds)?[)\]]?"
# Each column's other headings, as regular expressions in order of preference.
COLUMNS = {
    "file": ("file_?(?:name|path)", "(?:media_)?path"),
    "video": ("video_?(?:file|path)",),
    "image": ("image_?(?:file|path)", "first_frame"),
    "start": (f"start{IN_SECONDS}",),
    "end": (f"end{IN_SECONDS}",),
    "level": ("task_level",),
    "discipline": (),
    "domain": (),
    "note": (),
    "instruction": ("prompt(?:_for_gen)?", "caption", "text"),
    "checklist": ("qa_items",),
    "url": (),
    "source": ("source_video(?:_id)?",),
}
FILE_COLUMNS = ("file", "video", "image")
TYPED_SUFFIXES = (".parquet", ".jsonl", ".ndjson")
MAY_HOLD_TIMES = re.compile(
    r"(?:.*_)?(?:start|begin|beginning|onset|end|stop|finish|offset|timestamps?|segment)(?:_.*)?"
    rf"|(?:from|to|until|in|out|t[01]){IN_SECONDS}"
)

Values: TypeAlias = dict[str, Any] | InputError
"""A row by heading, or why it cannot be read."""


@dataclass(frozen=True)
class InputRow:
    where: str
    """The row's location, for messages."""
    base: Path
    """The folder that its paths start from."""
    cells: dict[str, str] = field(default_factory=dict)
    """The filled cells of our columns."""
    extra: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    original_path: str = ""
    """The path that a file had before it was embedded in the table."""


class TableReader:
    def __init__(self, columns: str, media: Path, unused: str) -> None:
        """`columns` is the flag --columns. Files that a table embeds are written to `media`.

        `unused` matches the columns of a table of cuts that --out was drafted without. They stay
        unused, because all its tasks would otherwise be drafted and paid for again.
        """
        self._mapping = dict(map(_parse_pair, split_commas(columns)))
        self._media, self._unused = media, unused
        self.unmatched = set(self._mapping.values())
        """The headings of --columns that no table has had."""

    def read(self, path: Path) -> list[InputRow]:
        if path.suffix.lower() == ".parquet":
            headings, rows = _parquet(path)
        elif path.suffix.lower() in TYPED_SUFFIXES:
            rows = lines = list(islice(read_json_lines(path), MAX_TASKS + 1))
            require_few_enough(len(lines))
            objects = (row for _, row in lines if isinstance(row, dict))
            if not (headings := list(dict.fromkeys(key for row in objects for key in row))):
                raise InputError(f"{path} has no row. Write one JSON object on each line.")
        else:
            headings, rows = self._csv(path)
        self.unmatched -= set(headings)
        columns = self._columns(path, headings)
        if not columns.keys() & FILE_COLUMNS:
            raise _no_header(path)
        if not (found := [self._row(path, where, row, columns) for where, row in rows]):
            raise InputError(f"{path} has no row below its header. Add one row for each task.")
        _refuse_numbered_classes(path, found)
        _name_extra_columns(path, found, columns)
        return found

    def _csv(self, path: Path) -> tuple[list[str], Iterable[tuple[str, Values]]]:
        rows = read_rows(path, width=2, most=MAX_TITLE_ROWS + MAX_TASKS + 1)
        for index, header in enumerate(rows[:MAX_TITLE_ROWS]):
            headings = [fold(cell) for cell in header.cells]
            if any(self._matches(column, headings) for column in FILE_COLUMNS):
                require_few_enough(len(below := rows[index + 1 :]))
                return headings, [(f"line {r.line}", _by_heading(headings, r.cells)) for r in below]
        raise _no_header(path)

    def _columns(self, path: Path, headings: Sequence[str]) -> dict[str, str]:
        """The heading of each of our columns that the table has."""
        columns = {}
        for column in COLUMNS:
            if len(matches := self._matches(column, headings)) > 1:
                raise InputError(f"{path} has two columns named {column}. Remove one.")
            if matches:
                columns[column] = matches[0]
        is_table_of_cuts = {"file", "start", "end"} <= columns.keys()
        if self._unused and is_table_of_cuts and path.suffix.lower() not in TYPED_SUFFIXES:
            return {
                column: heading
                for column, heading in columns.items()
                if column in self._mapping or not re.fullmatch(self._unused, heading)
            }
        return columns

    def _matches(self, column: str, headings: Sequence[str]) -> list[str]:
        if mapped := [heading for heading in headings if heading == self._mapping.get(column)]:
            return mapped
        free = [heading for heading in headings if heading not in self._mapping.values()]
        for form in (column, *(f"(?:{name})s?" for name in (column, *COLUMNS[column]))):
            if matches := [heading for heading in free if re.fullmatch(form, heading)]:
                return matches
        return []

    def _row(self, path: Path, place: str, row: Values, columns: Mapping[str, str]) -> InputRow:
        where = f"{path}, {place}"
        if isinstance(row, InputError):
            return InputRow(where, path.parent, problem=str(row))
        filled = {heading: value for heading, value in row.items() if not _is_empty(value)}
        cells, problem, original_path = {}, "", ""
        for column, heading in columns.items():
            is_second_file = column in FILE_COLUMNS and "file" in cells
            if heading not in filled or is_second_file:
                continue
            value = filled.pop(heading)
            if column in FILE_COLUMNS:
                if isinstance(value, dict):
                    original_path = str(value.get("path") or "")
                column, value = "file", self._path_of(value, path)
            if column == "domain" and isinstance(value, list):
                value = " | ".join(map(str, value))
            elif column in ("start", "end") and isinstance(value, float):
                value = f"{value:.3f}"
            elif isinstance(value, list | dict) and column != "checklist":
                problem = f"{heading} holds several values. Give one."
            cells[column] = _as_text(value)
        extra = json.loads(_as_json(filled), parse_constant=lambda _: None)
        return InputRow(where, path.parent, cells, extra, problem, original_path)

    def _path_of(self, value: Any, table: Path) -> Any:
        """The `datasets` library stores a picture or a video as {"bytes", "path"}."""
        match value:
            case bytes(data) | {"bytes": bytes(data)}:
                file = self._media.resolve() / table.stem / (digest(data) + _suffix_of(data))
                if not file.exists():
                    write_bytes(file, data)
                return str(file)
            case {"path": str(written)}:
                return written
        return value


def read_json_lines(path: Path) -> Iterator[tuple[str, Values]]:
    lines = enumerate(read_text(path).split("\n"), 1)
    return ((f"line {number}", _json_row(line)) for number, line in lines if line.strip())


def require_few_enough(tasks: int) -> None:
    if tasks > MAX_TASKS:
        raise InputError(
            f"The inputs list more tasks than the limit of {MAX_TASKS:,}. "
            "Divide them between several --out folders."
        )


def _json_row(line: str) -> Values:
    try:
        row = json.loads(line, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        return InputError(f"it is not valid JSON ({error}). Repair the line.")
    if not isinstance(row, dict):
        return InputError("it is not a JSON object. Write one object on each line.")
    return _by_name(row.items())


def _parquet(path: Path) -> tuple[list[str], Iterable[tuple[str, Values]]]:
    table = ParquetTable(path)
    require_few_enough(table.length)
    rows = (_by_name(zip(table.headings, cells, strict=True)) for cells in table.rows())
    return list(map(fold, table.headings)), ((f"row {n}", row) for n, row in enumerate(rows, 1))


def _by_name(cells: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A heading that is repeated gets a further underscore, so that no cell is lost."""
    row: dict[str, Any] = {}
    for heading, value in cells:
        name = fold(heading)
        while name in row:
            name += "_"
        row[name] = value
    return row


def _by_heading(headings: Sequence[str], cells: Sequence[str]) -> Values:
    pairs = list(zip_longest(headings, cells, fillvalue=""))
    if not headings[0] and cells[0].isdecimal():  # pandas writes row numbers without a heading
        del pairs[0]
    if stray := " ".join(cell for heading, cell in pairs if not heading).strip():
        return InputError(
            f"{stray!r} is in a column without a heading. Put quotes around a cell that contains "
            "a comma, or separate the cells with semicolons."
        )
    return _by_name(pair for pair in pairs if pair[0])


def _refuse_numbered_classes(path: Path, rows: Sequence[InputRow]) -> None:
    """Classes that were saved as numbers count from 0, so their 1 would be Level 2."""
    for column in ("level", "discipline", "domain"):
        cells = {row.cells[column] for row in rows if column in row.cells}
        is_numbered = cells and all(cell.isdecimal() for cell in cells)
        if is_numbered and (column != "level" or ("0" in cells and "2" not in cells)):
            raise InputError(
                f"{path} gives the {column} as the numbers of classes, such as {min(cells)}. Write "
                "their names. If the table comes from `datasets`, save it with to_parquet."
            )


def _name_extra_columns(path: Path, rows: Sequence[InputRow], columns: Mapping[str, str]) -> None:
    extra = list(dict.fromkeys(heading for row in rows for heading in row.extra))
    # Times under an unknown heading would be ignored, and the whole video would be used.
    times = [heading for heading in extra if MAY_HOLD_TIMES.fullmatch(heading)]
    if times and columns.keys() & {"file", "video"} and not {"start", "end"} <= columns.keys():
        raise InputError(
            f"{path}: {times[0]} is not a known column, and may hold the times of the cuts. Name "
            "the columns of times, as in --columns start=begin,end=stop, or rename this one."
        )
    if extra:
        logger.warning(
            f"{path}: these columns are copied to the specs, and otherwise not used: "
            f"{', '.join(extra)}. To use one, pass --columns."
        )


def _parse_pair(pair: str) -> tuple[str, str]:
    column, _, heading = map(fold, pair.partition("="))
    if column not in COLUMNS or not heading:
        raise InputError(
            f"--columns has {pair!r}. Write COLUMN=HEADING, where COLUMN is one of "
            f"{', '.join(COLUMNS)}, and HEADING is its name in your table."
        )
    return column, heading


def _no_header(path: Path) -> InputError:
    return InputError(
        f"{path} needs a header with a column named file, video or image. If that column has "
        "another name, pass --columns file=NAME."
    )


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, dict):
        return all(map(_is_empty, value.values()))
    return value in (None, []) or (isinstance(value, float) and math.isnan(value))


def _as_text(value: Any) -> str:
    if isinstance(value, float):  # pandas stores whole numbers so, if their column has a gap
        return str(value).removesuffix(".0")
    return _as_json(value) if isinstance(value, list | dict) else str(value).strip()


def _as_json(value: Any) -> str:
    """Binary values are left out, and others that JSON lacks, such as dates, become text."""
    return json.dumps(value, default=lambda each: None if isinstance(each, bytes) else str(each))


def _suffix_of(data: bytes) -> str:
    """A suffix only tells a photo from a video. Their decoders find the format from the content."""
    try:
        Image.open(io.BytesIO(data)).close()
    except OSError:
        return ".mp4"
    except Image.DecompressionBombError:
        pass  # it is a photo, which fails when it is read
    return ".jpg"
