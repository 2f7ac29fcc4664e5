"""Write a document as JSON, CSV, Markdown or LaTeX. Text from users and judges is escaped."""

import csv
import io
import json
import re
from collections.abc import Callable
from dataclasses import replace

from labinstruct.eval.summary import Number
from labinstruct.progress import printable
from labinstruct.report.document import Cell, Document, Table

LATEX_ESCAPES = str.maketrans(
    {char: rf"\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # After a line break command, LaTeX would read these as its arguments.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
    | {"→": r"$\rightarrow$"}
)


def as_json(document: Document) -> str:
    return json.dumps(document.json, indent=2, allow_nan=False)


def as_csv(document: Document) -> str:
    """Repeat the notes in every row, so that sorting or filtering cannot remove them."""
    notes = " ".join([*(f"{mark}." for mark in document.marks), *document.notes])
    records = [record | {"notes": notes} for record in document.records or [{}]]
    columns = [*dict.fromkeys(key for record in records for key in record if key != "notes")]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*columns, "notes"], lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _escape_formula(value) for key, value in r.items()} for r in records)
    return text.getvalue().rstrip("\n")


def markdown_text(text: str) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def markdown_code(text: str) -> str:
    """A code span that no backtick in the text can end."""
    fence = "`" + max(re.findall("`+", text), default="")
    space = " " if "`" in text else ""
    return f"{fence}{space}{printable(text)}{space}{fence}"


def as_markdown(document: Document) -> str:
    def plain(cell: Cell) -> str:
        return str(cell) if isinstance(cell, Number) else markdown_text(cell)

    def block(table: Table) -> str:
        rule = ["---"] + ["---" if table.prose else "---:"] * (len(table.header) - 1)
        rows = [map(plain, table.header), rule, *(map(plain, row) for row in table.rows)]
        lines = (f"| {' | '.join(cells)} |" for cells in rows)
        return "\n".join([f"**{plain(document.title_of(table))}**", "", *lines])

    notes = "\n".join(f"- {plain(note)}" for note in document.notes)
    return "\n\n".join([*map(block, document.tables), notes])


def as_latex(document: Document) -> str:
    """Write booktabs tables. Each table repeats the notes, because users paste one at a time."""

    def plain(cell: Cell) -> str:
        if isinstance(cell, Number):
            interval = rf" {{\scriptsize ${cell.interval_text}$}}" if cell.interval else ""
            return re.sub(r"[-+]?[\d.]+", r"$\g<0>$", cell.text) + interval
        return printable(cell).translate(LATEX_ESCAPES)

    def block(table: Table) -> str:
        header, *rows = (" & ".join(map(plain, row)) + r" \\" for row in narrowed(table))
        others = len(table.header) - 1
        columns = "l" + (rf"p{{{0.6 / others:.2f}\linewidth}}" if table.prose else "r") * others
        size = r"\scriptsize\setlength{\tabcolsep}{2pt}" if table.dense else ""
        lines = [
            r"\begin{table}",
            r"\centering" + size,
            rf"\caption{{{plain(document.title_of(table))}}}",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            rf"\par\smallskip{{\footnotesize {plain(' '.join(document.notes))}\par}}",
            r"\end{table}",
        ]
        return "\n".join(lines)

    return "\n\n".join(map(block, document.tables))


def narrowed(table: Table) -> list[list[Cell]]:
    """Return the header and the rows. In a dense table, only Overall keeps its interval."""

    def fitted(cell: Cell, column: str) -> Cell:
        crowded = table.dense and column != "Overall"
        return replace(cell, interval=None) if crowded and isinstance(cell, Number) else cell

    return [list(map(fitted, row, table.header)) for row in (table.header, *table.rows)]


def _escape_formula(value: str | float | None) -> str | float | None:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


FORMATS: dict[str, Callable[[Document], str]] = {
    "json": as_json,
    "csv": as_csv,
    "markdown": as_markdown,
    "latex": as_latex,
}
