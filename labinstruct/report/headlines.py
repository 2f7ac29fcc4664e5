"""The large numbers at the top of a report."""

from collections.abc import Sequence
from dataclasses import dataclass

from labinstruct.analysis.comparison import SIGNED, Comparison
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import VIEW_TITLES, shown_summaries
from labinstruct.report.document import Number


@dataclass(frozen=True)
class Headline:
    title: str
    number: Number
    details: Sequence[str]


def score_headlines(board: EvalResult) -> list[Headline]:
    return [
        Headline(VIEW_TITLES[view], summary.number(), [f"{summary.coverage_text} tasks judged"])
        for view, summary in shown_summaries(board.views).items()
    ]


def difference_headlines(pair: Comparison) -> list[Headline]:
    """Every number is on the tasks judged in both, so a missing verdict cannot pass for a gain."""
    return [
        Headline(
            VIEW_TITLES[view],
            difference.number(style=SIGNED),
            [
                " → ".join(board.views[view].number().text for board in pair.boards.values()),
                f"{difference.coverage_text} tasks judged in both",
            ],
        )
        for view, difference in shown_summaries(pair.views).items()
    ]
