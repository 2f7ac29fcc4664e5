"""Results, on standard output."""

import json
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.eval.table import ScoreTable
from labinstruct.progress import console


def print_scores(boards: Sequence[Scoreboard], title: str, as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(boards[-1].to_json(), indent=2))
        return
    scores = ScoreTable.of(boards)
    table = Table(scores.header[0], box=box.SIMPLE_HEAD)
    for name in scores.header[1:]:
        table.add_column(name, justify="right")
    for row in scores.rows:
        table.add_row(*row, style="bold" if row[0] == "Overall" else None)
    out = Console(markup=False, emoji=False, highlight=False)
    out.print(title, style="bold", soft_wrap=True)
    out.print(table)
    out.print("\n".join(scores.notes), soft_wrap=True)


def list_unjudged(reasons: Mapping[str, str]) -> int:
    """Returns the exit status."""
    for task, reason in reasons.items():
        console.print(f"Unjudged: {task}: {reason}")
    return int(bool(reasons))
