"""The notes under a table of results. Those of a single result are in `EvalResult.notes`."""

from collections.abc import Iterable, Mapping, Sequence

from labinstruct.eval.intervals import MIN_CLUSTERS
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import Summary
from labinstruct.reward.judges import Identity

INTERVAL_NOTE = "Brackets show 95 % confidence intervals, with tasks clustered by source video."


def notes_on(
    results: Sequence[EvalResult],
    scores: Sequence[Mapping[str, Summary]] = (),
    of_table: Sequence[str] = (),
) -> list[str]:
    """`scores` has the views that the table shows, and `of_table` what only that table knows."""
    names: dict[str, list[str]] = {}
    for result in results:
        for note in dict.fromkeys(result.notes):
            names.setdefault(note, []).append(result.name)
    notes = [
        note if len(whose) == len(results) else f"{', '.join(whose)}: {note}"
        for note, whose in names.items()
    ]
    notes += of_table
    if any(result.seeds for result in results):
        but = "" if all(r.seeds for r in results) else ", but not for a result of one seed"
        notes.append(f"The intervals include the spread between seeds{but}.")
    notes += judge_notes(judge for result in results for judge in result.judges)
    if any(summary.intervals for views in scores for summary in views.values()):
        notes.append(INTERVAL_NOTE)
    elif scores:
        notes.append(
            f"No intervals are shown: they need tasks from at least {MIN_CLUSTERS} source videos."
        )
    return list(dict.fromkeys(notes))


def judge_notes(judges: Iterable[Identity]) -> list[str]:
    return list(dict.fromkeys(f"Judge: {judge}." for judge in judges))
