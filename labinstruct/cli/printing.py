"""Results, on standard output."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import rich.table
import tyro
from rich import box
from rich.console import Console

from labinstruct.llm.meter import used_so_far
from labinstruct.progress import printable, printable_lines
from labinstruct.report.document import Document, Table
from labinstruct.report.formats import FORMATS, narrowed
from labinstruct.reward.judges.settings import USAGE_FOLDER, JudgeSettings

logger = logging.getLogger(__name__)

ANY_WIDTH = 10_000


@dataclass(frozen=True)
class Output:
    format: Literal["table", "json", "csv", "markdown", "latex"] = "table"
    """What to print."""
    json: bool = False
    """The same as --format json."""

    @property
    def is_json(self) -> bool:
        return self.json or self.format == "json"

    def show(self, document: Document) -> None:
        if render := FORMATS.get("json" if self.json else self.format):
            print(render(document))
            return
        for table in document.tables:
            _print_table(document.title_of(table), table)
        print("\n".join(map(printable, document.notes)))


OutputFlags: TypeAlias = Annotated[Output, tyro.conf.arg(name="")]


def print_either(as_json: bool, document: object, text: str) -> None:
    print(json.dumps(document, indent=2) if as_json else printable_lines(text))


def list_unjudged(reasons: Mapping[str, str]) -> int:
    """Returns the exit status."""
    for video, reason in reasons.items():
        logger.warning(printable(f"Unjudged: {video}: {reason}"))
    return int(bool(reasons))


def print_usage(judge: JudgeSettings, out: Path, who: str = "The judge") -> None:
    if (used := used_so_far(out / USAGE_FOLDER)).requests:
        logger.info(f"{who}, over all work on this folder: {judge.describe(used)}.")


def _print_table(title: str, table: Table) -> None:
    header, *rows = ([printable(str(cell)) for cell in row] for row in narrowed(table))
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, collapse_padding=table.dense)
    for index, name in enumerate(header):
        left = table.prose or index == 0
        drawn.add_column(
            name, justify="left" if left else "right", overflow="fold", no_wrap=index == 0
        )
    for row in rows:
        drawn.add_row(*row, style="bold" if row[0] == "Overall" else None)
    out = Console(
        markup=False, emoji=False, highlight=False, width=None if table.wraps else ANY_WIDTH
    )
    out.print(printable(title), style="bold", soft_wrap=True)
    out.print(drawn)
