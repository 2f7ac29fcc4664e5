"""Read CSV files as spreadsheets save them: with any separator, title rows and empty rows."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.files import read_text
from labinstruct.schema import fold

# The comma comes last, so that it loses a tie: it may be a decimal comma.
SEPARATORS = "\t;,"
NO_HEADING = ""
"""The key of the cells whose column has no heading."""
TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?|[.,]\d+)")


@dataclass(frozen=True)
class Row:
    line: int
    """The line on which the row starts. A quoted cell may continue on further lines."""
    cells: list[str]
    has_open_quote: bool


def read_rows(path: Path, width: int) -> list[Row]:
    """The non-empty rows. The separator is the one that gives most rows at least `width` cells."""
    lines = [f"{line}\n" for line in read_text(path).split("\n")]
    splits = [_split(lines, separator) for separator in SEPARATORS]
    rows = max(splits, key=lambda rows: sum(len(row.cells) >= width for row in rows))
    if broken := next((row for row in rows if row.has_open_quote), None):
        raise open_quote(path, broken.line)
    return rows


def open_quote(path: Path, line: int) -> InputError:
    return InputError(
        f'{path}, line {line}: a quote (") opens a cell and is not closed, so the rows below '
        "would become part of that cell. Close the quote, or remove it."
    )


def read_records(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> dict[int, dict[str, str]]:
    """The rows below the header, as {line number: {column name: cell}}.

    A known column may be headed by its plural, or by a match of its regular expression in
    `aliases`. Other columns keep their headings.
    """
    known = [*required, *optional]
    rows = read_rows(path, max(2, len(required)))
    for index, row in enumerate(rows):
        if set(required) <= set(names := _column_names(row.cells, known, aliases or {})):
            if twice := [name for name in known if names.count(name) > 1]:
                raise InputError(f"{path} has two columns named {twice[0]}. Remove one.")
            return {below.line: _record(names, below.cells) for below in rows[index + 1 :]}
    raise InputError(f"{path} needs a header with the columns {', '.join(required)}.")


def seconds(cell: str) -> float | None:
    """Parse a time such as `83.5`, `1:23.5` or `00:01:23,5`. Return None for anything else."""
    if not (match := TIME.fullmatch(cell)):
        return None
    hours, minutes, rest = (float(part.replace(",", ".")) for part in match.groups("0"))
    return 3600 * hours + 60 * minutes + rest


def _split(lines: Sequence[str], separator: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, start = [], 0
    try:
        for cells in reader:
            own = lines[start : reader.line_num]
            is_open = len(own) > 1 and not _quotes_are_closed(own, separator)
            rows.append(Row(start + 1, [cell.strip() for cell in cells], is_open))
            start = reader.line_num
    except csv.Error:  # a cell has outgrown the reader's limit of 128 kB
        rows.append(Row(start + 1, [], has_open_quote=True))
    return [row for row in rows if any(row.cells) or row.has_open_quote]


def _quotes_are_closed(lines: Sequence[str], separator: str) -> bool:
    """Strict reading is only for rows of several lines. It would refuse `"A" is brine`."""
    tight = (re.sub('" +', '"', line) for line in lines)
    try:
        list(csv.reader(tight, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _column_names(
    headings: Sequence[str], known: Sequence[str], aliases: Mapping[str, str]
) -> list[str]:
    names = [fold(heading) for heading in headings]
    for column in known:
        if column not in names:
            forms = re.compile(f"(?:{aliases.get(column, column)})s?")
            names = [column if forms.fullmatch(name) else name for name in names]
    return names


def _record(names: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    pairs = list(zip_longest(names, cells, fillvalue=""))
    return dict(pairs) | {NO_HEADING: " ".join(cell for name, cell in pairs if not name).strip()}
