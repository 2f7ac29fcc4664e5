"""The tables of a report: one model's scores, two in pairs, or many ranked."""

from collections.abc import Sequence

from labinstruct.eval.analysis.comparison import Comparison, can_be_paired
from labinstruct.eval.analysis.leaderboard import leaderboard
from labinstruct.eval.entries import Entry
from labinstruct.eval.report.document import Document
from labinstruct.eval.report.score_tables import (
    breakdown_tables,
    causes_table,
    figures_table,
    items_table,
    notes_on,
)


def overview(entries: Sequence[Entry], published: bool) -> Document:
    boards = {entry.name: entry.board for entry in entries}
    pair = Comparison(*entries) if len(entries) == 2 and can_be_paired(*entries) else None
    if published or (len(entries) > 1 and not pair):
        ranking = leaderboard(entries, published)
        tables, notes = list(ranking.tables), ranking.notes
    else:
        tables = [figures_table(name, board.views) for name, board in boards.items()]
        notes = pair.notes if pair else notes_on(list(boards.values()))
    if pair:
        tables.append(pair.differences_table())
    tables += [causes_table(boards), *breakdown_tables(boards)]
    tables += [items_table(board, f"{name}: items by dimension") for name, board in boards.items()]
    subset = any(board.is_subset for board in boards.values())
    contaminated = any(board.is_contaminated for board in boards.values())
    return Document(None, [], tables, notes, subset, contaminated)
