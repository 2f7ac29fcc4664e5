"""The notes under a table of results. Those of a single result are in `EvalResult.notes`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from labinstruct.analysis.comparison import unlike_settings
from labinstruct.eval.intervals import MIN_CLUSTERS
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import OTHER_INSTRUCTIONS, OTHER_JUDGES
from labinstruct.eval.summary import Summary
from labinstruct.reward.judges import Identity

INTERVAL_NOTE = "Brackets show 95 % confidence intervals, with tasks clustered by source video."


def notes_on(
    results: Sequence[EvalResult],
    scores: Sequence[Mapping[str, Summary]] = (),
    of_table: Sequence[str] = (),
    are_ranked: bool = False,
) -> list[str]:
    """`scores` has the views that the table shows, and `of_table` what only that table knows."""
    names: dict[str, list[str]] = {}
    for result in results:
        for note in dict.fromkeys(result.notes):
            names.setdefault(note, []).append(result.name)
    own = [f"{', '.join(whose)}: {note}" if are_ranked else note for note, whose in names.items()]
    notes = [*difference_notes(results, are_ranked), *own, *of_table]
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


def difference_notes(results: Sequence[EvalResult], are_ranked: bool) -> list[str]:
    """Say in what the results differ, besides their models."""
    pairs = list(combinations(results, 2))
    settings: dict[str, str] = {}
    for first, second in pairs:
        if second.name not in settings and (keys := unlike_settings(first, second)):
            settings[second.name] = (
                f"{first.name} and {second.name} were generated with different settings "
                f"({', '.join(keys)}), which may cause a difference in the scores."
            )
    notes = list(settings.values())
    if tasks := {d.task for a, b in pairs for d in OTHER_INSTRUCTIONS.broken_by(a.spec, b.spec)}:
        notes.append(
            "The models were given different instructions, which may cause a difference in the "
            f"scores. Tasks affected: {len(tasks)}."
        )
    if any(OTHER_JUDGES.broken_by(a.spec, b.spec) for a, b in pairs):
        notes.append("The models had different judges, which may cause a difference in the scores.")
    # Unlike a comparison, a ranking does not keep to the tasks that all results have.
    scored = {frozenset((t.id, t.checklist) for t in r.tasks if t.id in r.judged) for r in results}
    if are_ranked and len(scored) > 1:
        notes.append(
            "These models were scored on different tasks. "
            "Use `compare` to compare two models on the tasks that they share."
        )
    return notes
