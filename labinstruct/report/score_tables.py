"""The documents that `score` and `explain` print, and the tables that other documents share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple

from labinstruct.eval.causes import CAUSE_TITLES, causes_of, effect_of
from labinstruct.eval.intervals import MIN_CLUSTERS
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Sample
from labinstruct.eval.summary import (
    INTERVAL_NOTE,
    METRIC_TITLES,
    VIEW_TITLES,
    Summary,
    shown_summaries,
)
from labinstruct.report.document import Cell, Document, Number, Record, Table
from labinstruct.reward.scoring import missed
from labinstruct.reward.verdicts import Answer


def scores_document(board: EvalResult, title: str) -> Document:
    groups = {"level": shown_summaries(board.views), **board.breakdowns}
    records: list[Record] = [
        {"by": kind, "group": name} | summary.to_record()
        for kind, summaries in groups.items()
        for name, summary in summaries.items()
    ]
    tables = [metrics_table(title, board.views), *breakdown_tables({"Overall": board})]
    return Document(
        board.to_json(), records, tables, notes_on([board]), board.is_subset, board.is_contaminated
    )


def explanation_document(board: EvalResult, every_miss: bool) -> Document:
    """List missed items: all with `every_miss`, else only critical or gate-closing ones."""
    samples = board.samples
    videos = {sample.name: _explained(sample) for sample in samples}
    records: list[Record] = [
        {"video": sample.name, "overall": (sample.metrics or {}).get("overall")} | item
        for sample in samples
        for item in missed_items(sample) or [{"unjudged": sample.failure}]
    ]
    rows = [
        [
            sample.name,
            f"{answer.item.qa_id} {answer.verdict}: {effect_of(answer) or answer.item.importance}",
            _question_and_reason(answer),
        ]
        for sample in samples
        for answer in missed(sample.answers)
        if every_miss or effect_of(answer)
    ]
    title = "Missed items" if every_miss else "Closed gates and missed critical items"
    header = ["Video", "Item", "Question"]
    tables = [
        Table(title, header, rows, prose=True, wraps=True),
        causes_table({"Videos": board}),
        items_table(board),
    ]
    notes = [*board.notes, *judge_notes([board])]
    json = {"causes": board.causes.to_json(), "videos": videos, "notes": notes}
    return Document(json, records, tables, notes, board.is_subset, board.is_contaminated)


def metrics_table(title: str, views: Mapping[str, Summary], style: str = ".1f") -> Table:
    views = shown_summaries(views)
    rows: list[list[Cell]] = [
        [name, *(summary.number(metric, style) for summary in views.values())]
        for metric, name in METRIC_TITLES.items()
    ]
    rows.append(["Tasks judged", *(summary.coverage_text for summary in views.values())])
    return Table(title, ["", *(VIEW_TITLES[view] for view in views)], rows)


def breakdown_tables(boards: Mapping[str, EvalResult]) -> list[Table]:
    """Show Overall by discipline and by domain. A table of only one group is left out."""
    tables = []
    for kind in ("discipline", "domain"):
        columns = [board.breakdowns[kind] for board in boards.values()]
        rows: list[list[Cell]] = []
        for group in sorted({group for column in columns for group in column}):
            summaries = [column.get(group, Summary(0, 0, None)) for column in columns]
            coverage = ", ".join(summary.coverage_text for summary in summaries)
            name = group.replace("_", " ").capitalize()
            rows.append([name, *(summary.number() for summary in summaries), coverage])
        if len(rows) > 1:
            tables.append(Table(f"Overall by {kind}", ["", *boards, "Tasks judged"], rows))
    return tables


def causes_table(boards: Mapping[str, EvalResult]) -> Table:
    columns = [board.causes for board in boards.values()]
    rows: list[list[Cell]] = [
        [title, *(Number(causes.videos[cause], style=".0f") for causes in columns)]
        for cause, title in CAUSE_TITLES.items()
    ]
    rows.append(
        ["Judged", *(f"{b.causes.judged_videos}/{len(b.samples)}" for b in boards.values())]
    )
    return Table("Videos by cause (a video can have several)", ["", *boards], rows)


def items_table(board: EvalResult, title: str = "Items by dimension") -> Table:
    rows = [[name, *map(str, astuple(counts))] for name, counts in board.causes.dimensions.items()]
    return Table(title, ["", "Items", "No", "Unjudgeable", "Critical", "Critical missed"], rows)


def notes_on(boards: Sequence[EvalResult]) -> list[str]:
    notes = dict.fromkeys(note for board in boards for note in board.notes)
    summaries = (summary for board in boards for summary in board.views.values())
    return [*notes, *judge_notes(boards), interval_note(summaries)]


def judge_notes(boards: Iterable[EvalResult]) -> list[str]:
    return [*dict.fromkeys(f"Judge: {judge}." for board in boards for judge in board.judges)]


def interval_note(summaries: Iterable[Summary]) -> str:
    if any(summary.intervals for summary in summaries):
        return INTERVAL_NOTE
    return f"No intervals are shown: they need tasks from at least {MIN_CLUSTERS} source videos."


def _question_and_reason(answer: Answer) -> str:
    if not answer.rationale:
        return answer.item.question
    return f"{answer.item.question} The judge's reason: {answer.rationale}"


def _explained(sample: Sample) -> dict[str, object]:
    if not sample.metrics:
        return {"unjudged": sample.failure}
    causes = causes_of(sample.answers)
    return {"overall": sample.metrics["overall"], "causes": causes, "missed": missed_items(sample)}


def missed_items(sample: Sample) -> list[Record]:
    return [
        answer.item.model_dump(mode="json")
        | {"verdict": answer.verdict, "effect": effect_of(answer), "rationale": answer.rationale}
        for answer in missed(sample.answers)
    ]
