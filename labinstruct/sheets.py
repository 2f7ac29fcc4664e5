"""Read CSV files as spreadsheets save them: with any separator, title rows and empty rows."""

import csv
import io
import re
from collections.abc import Sequence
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
    cells: list[str]


def read_rows(path: Path, width: int) -> list[Row]:
    """The non-empty rows. The separator is the one that gives most rows at least `width` cells."""
    text = read_text(path)
    try:
        splits = [_split(text, separator) for separator in SEPARATORS]
    except csv.Error as error:
        raise InputError(f"{path} is not a table ({error}). Repair or replace it.") from None
    return max(splits, key=lambda rows: sum(len(row.cells) >= width for row in rows))


def read_records(
    path: Path, required: Sequence[str], once: Sequence[str] = ()
) -> dict[int, dict[str, str]]:
    """The rows below the header, as {line number: {column name: cell}}.

    The columns named in `once` may not be repeated.
    """
    rows = read_rows(path, max(2, len(required)))
    for index, row in enumerate(rows):
        if set(required) <= set(names := [fold(cell) for cell in row.cells]):
            if twice := [name for name in once if names.count(name) > 1]:
                raise InputError(f"{path} has two columns named {twice[0]}. Remove one.")
            return {below.line: _record(names, below.cells) for below in rows[index + 1 :]}
    raise InputError(f"{path} needs a header with the columns {', '.join(required)}.")


def seconds(cell: str) -> float | None:
    """Parse a time such as `83.5`, `1:23.5` or `00:01:23,5`. Return None for anything else."""
    if not (match := TIME.fullmatch(cell)):
        return None
    hours, minutes, rest = (float(part.replace(",", ".")) for part in match.groups("0"))
    return 3600 * hours + 60 * minutes + rest


def _split(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _record(names: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    pairs = list(zip_longest(names, cells, fillvalue=""))
    return dict(pairs) | {NO_HEADING: " ".join(cell for name, cell in pairs if not name).strip()}
