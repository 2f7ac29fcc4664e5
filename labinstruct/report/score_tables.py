"""The documents that `score` and `explain` print, and the tables that other documents share."""

from collections.abc import Mapping
from dataclasses import astuple

from labinstruct.eval.causes import CAUSE_TITLES, causes_of, effect_of
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Sample
from labinstruct.eval.summary import Number, Summary, shown_summaries
from labinstruct.report.best_of_tables import with_best_of
from labinstruct.report.document import (
    VIEW_TITLES,
    Cell,
    Document,
    Record,
    Table,
    marks_of,
    record_of,
)
from labinstruct.report.notes import notes_on
from labinstruct.reward.scoring import METRICS, missed
from labinstruct.reward.verdicts import Answer

METRIC_TITLES = {metric: metric.replace("_", " ").capitalize() for metric in METRICS}


def scores_document(result: EvalResult, title: str) -> Document:
    groups = {"level": shown_summaries(result.views), **result.breakdowns}
    records: list[Record] = [
        {"by": kind, "group": name} | record_of(summary)
        for kind, summaries in groups.items()
        for name, summary in summaries.items()
    ]
    tables = [metrics_table(title, result.views), *breakdown_tables({"Overall": result})]
    json, notes = result.to_json(), notes_on([result], [result.views])
    document = Document(json, records, tables, notes, marks_of([result], result.tasks))
    return with_best_of(document, title, result.best_of) if result.best_of else document


def explanation_document(result: EvalResult, every_miss: bool) -> Document:
    """List missed items: all with `every_miss`, else only critical or gate-closing ones."""
    videos = {sample.name: _explained(sample) for sample in result.samples}
    records: list[Record] = [
        {"video": sample.name, "overall": (sample.metrics or {}).get("overall")} | item
        for sample in result.samples
        for item in missed_items(sample) or [{"unjudged": sample.failure}]
    ]
    rows = [
        [
            sample.name,
            f"{answer.item.qa_id} ({effect_of(answer) or answer.item.importance})",
            answer.verdict,
            _question_and_reason(answer),
        ]
        for sample in result.samples
        for answer in missed(sample.answers)
        if every_miss or effect_of(answer)
    ]
    title = "Missed items" if every_miss else "Closed gates and missed critical items"
    header = ["Video", "Item", "Verdict", "Question"]
    tables = [
        Table(title, header, rows, prose=True, wraps=True),
        causes_table({"Videos": result}),
        items_table(result),
    ]
    notes = notes_on([result])
    json = {"causes": result.causes.to_json(), "videos": videos, "notes": notes}
    return Document(json, records, tables, notes, marks_of([result], result.tasks))


def metrics_table(title: str, views: Mapping[str, Summary], style: str = ".1f") -> Table:
    views = shown_summaries(views)
    rows: list[list[Cell]] = [
        [name, *(summary.number(metric, style) for summary in views.values())]
        for metric, name in METRIC_TITLES.items()
    ]
    rows.append(["Tasks judged", *(summary.coverage_text for summary in views.values())])
    return Table(title, ["", *(VIEW_TITLES[view] for view in views)], rows)


def breakdown_tables(results: Mapping[str, EvalResult]) -> list[Table]:
    """Show Overall by discipline and by domain. A table of only one group is left out."""
    tables = []
    for kind in ("discipline", "domain"):
        columns = [result.breakdowns[kind] for result in results.values()]
        rows: list[list[Cell]] = []
        for group in sorted({group for column in columns for group in column}):
            summaries = [column.get(group, Summary(0, 0, None)) for column in columns]
            coverage = ", ".join(summary.coverage_text for summary in summaries)
            name = group.replace("_", " ").capitalize()
            rows.append([name, *(summary.number() for summary in summaries), coverage])
        if len(rows) > 1:
            tables.append(Table(f"Overall by {kind}", ["", *results, "Tasks judged"], rows))
    return tables


def causes_table(results: Mapping[str, EvalResult]) -> Table:
    columns = [result.causes for result in results.values()]
    rows: list[list[Cell]] = [
        [title, *(Number(causes.videos[cause], style=".0f") for causes in columns)]
        for cause, title in CAUSE_TITLES.items()
    ]
    rows.append(
        ["Judged", *(f"{r.causes.judged_videos}/{len(r.samples)}" for r in results.values())]
    )
    return Table("Videos by cause (a video can have several)", ["", *results], rows)


def items_table(result: EvalResult, title: str = "Items by dimension") -> Table:
    rows = [[name, *map(str, astuple(counts))] for name, counts in result.causes.dimensions.items()]
    return Table(title, ["", "Items", "No", "Unjudgeable", "Critical", "Critical missed"], rows)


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
