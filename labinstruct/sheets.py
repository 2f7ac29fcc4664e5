"""Read CSV files as spreadsheets save them: with any separator, title rows and empty rows."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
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


def read_rows(path: Path, width: int, most: int | None = None) -> list[Row]:
    """The first `most` non-empty rows.

    The separator is the one that gives most rows at least `width` cells.
    """
    lines = read_text(path).split("\n")
    splits = [list(islice(_split(lines, separator), most)) for separator in SEPARATORS]
    rows = max(splits, key=lambda rows: sum(len(row.cells) >= width for row in rows))
    if broken := next((row for row in rows if row.has_open_quote), None):
        raise InputError(
            f'{path}, line {broken.line}: a quote (") opens a cell that would take in the rows '
            "below. Close the quote on this line, or remove it."
        )
    return rows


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
    # A Chinese or Japanese keyboard types wide digits and colons.
    if not (match := TIME.fullmatch(unicodedata.normalize("NFKC", cell))):
        return None
    hours, minutes, rest = (float(part.replace(",", ".")) for part in match.groups("0"))
    return 3600 * hours + 60 * minutes + rest


def _split(lines: Sequence[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(map("{}\n".format, lines), delimiter=separator, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            is_open = _has_open_quote(lines[start : reader.line_num], cells, separator)
            if any(stripped := [cell.strip() for cell in cells]) or is_open:
                yield Row(start + 1, stripped, is_open)
            start = reader.line_num
    except csv.Error:  # a cell has outgrown the reader's limit of 128 kB
        yield Row(start + 1, [], has_open_quote=True)


def _has_open_quote(lines: Sequence[str], cells: Sequence[str], separator: str) -> bool:
    """Whether a line break in one of a row's cells comes from a mistake in its quotes."""
    if not any("\n" in cell for cell in cells):
        return False
    # Two stray quotes, such as ditto marks, are valid CSV. But each line is then a whole row.
    if len(cells) > 2 and all(line.count(separator) == len(cells) - 1 for line in lines):
        return True
    tight = (re.sub('" +', '"', f"{line}\n") for line in lines)
    try:
        list(csv.reader(tight, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return False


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
