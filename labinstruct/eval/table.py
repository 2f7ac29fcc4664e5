"""The table of nine figures by level, as text that the terminal, a page and a card all show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from labinstruct.eval.scoreboard import VIEWS, Scoreboard
from labinstruct.reward.scoring import FIGURES

VIEW_TITLES = {"L1": "Level 1", "L2": "Level 2", "pooled": "Pooled"}


def figure_text(board: Scoreboard, view: str, figure: str) -> str:
    figures = board.views[view]
    return f"{figures[figure]:.1f}" if figures else "n/a"


@dataclass(frozen=True)
class ScoreTable:
    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    @classmethod
    def of(cls, boards: Sequence[Scoreboard]) -> Self:
        """With two boards, each cell reads `before → after`."""
        rows = [
            [
                figure.replace("_", " ").capitalize(),
                *(" → ".join(figure_text(b, view, figure) for b in boards) for view in VIEWS),
            ]
            for figure in FIGURES
        ]
        coverage = (
            dict.fromkeys("{judged}/{total}".format(**board.coverage(view)) for board in boards)
            for view in VIEWS
        )
        rows.append(["Tasks judged", *map(" → ".join, coverage)])
        judges = dict.fromkeys(str(judge) for board in boards for judge in board.judges)
        notes = [*dict.fromkeys(note for board in boards for note in board.notes)]
        return cls(["", *VIEW_TITLES.values()], rows, [*notes, *(f"Judge: {j}." for j in judges)])
