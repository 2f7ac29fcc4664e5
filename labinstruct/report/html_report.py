"""Write report.html, with tables, charts and videos. It needs only its own folder, no network."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations, islice
from pathlib import Path

from labinstruct.analysis.comparison import Comparison, paired
from labinstruct.data.task import Dimension
from labinstruct.eval.causes import CAUSE_TITLES
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import shown_summaries
from labinstruct.report.best_of_tables import best_of_chart, curves_of, with_best_of
from labinstruct.report.charts import Chart
from labinstruct.report.comparison_tables import (
    comparison_document,
    differences_table,
    pairs_tables,
    seed_tables,
)
from labinstruct.report.document import VIEW_TITLES, Document, Table, labelled, shared_marks
from labinstruct.report.leaderboard_tables import leaderboard_document
from labinstruct.report.notes import INTERVAL_NOTE, judge_notes, notes_on
from labinstruct.report.page_videos import PageVideos
from labinstruct.report.pages import write_page
from labinstruct.report.score_tables import (
    breakdown_tables,
    causes_table,
    items_table,
    metrics_table,
)
from labinstruct.report.task_cards import median_card, task_cards

SHOWN_SETTINGS = ("steps", "guidance", "shift", "fps", "resolution")
MAX_ALL_PAIRS = 5
"""Each of more rows is compared only with the first."""


@dataclass(frozen=True)
class Background:
    """What the top of a page says beyond what its results hold, such as a run's recipe."""

    facts: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    settings: Table | None = None


def write_report(
    page: Path,
    title: str,
    results: Sequence[EvalResult],
    charts: Sequence[Chart] = (),
    published: bool = False,
    background: Background | None = None,
) -> None:
    """Show one model's scores, a paired comparison of two models, or a leaderboard of more."""
    background = background or Background()
    others = len(results) - 1
    both = islice(combinations(results, 2), others if len(results) > MAX_ALL_PAIRS else None)
    compared = [paired(first, second) for first, second in both]
    last_minus_first = compared[others - 1] if others else None
    pair = last_minus_first if others == 1 else None
    document = _document(results, [each for each in compared if each], published)
    videos = PageVideos(page)
    cards = task_cards(results, videos)
    for name, best in curves_of(results):
        document, charts = with_best_of(document, name, best), [*charts, best_of_chart(name, best)]
    # A difference is on the tasks judged in both, so a missing verdict cannot pass for a gain.
    headlines, example = {}, None
    if pair:
        headlines, example = shown_summaries(pair.views), median_card(cards, pair.differences)
    elif len(results) == 1:
        [result] = results
        headlines, example = shown_summaries(result.views), median_card(cards, result.judged)

    # These are no caveats, and have their own places on the page.
    elsewhere = [*judge_notes(j for result in results for j in result.judges), INTERVAL_NOTE]
    notes = dict.fromkeys([*document.notes, *background.notes])
    write_page(
        page,
        "report.html.jinja",
        title=title,
        results=results,
        pair=pair,
        changes=last_minus_first.differences if last_minus_first else {},
        headlines=headlines,
        example=example,
        facts=_facts(results) | dict(background.facts),
        caveats=[note for note in notes if note not in elsewhere],
        interval_note=INTERVAL_NOTE if INTERVAL_NOTE in notes else "",
        document=document,
        charts=[asdict(chart) for chart in charts if any(chart.lines.values())],
        settings=background.settings,
        view_titles=VIEW_TITLES,
        labelled=labelled,
        cards=cards,
        dimensions={dimension.name: dimension.value for dimension in Dimension},
        causes=CAUSE_TITLES | {"unjudged": "Unjudged"},
    )
    videos.remove_unused()


def _facts(results: Sequence[EvalResult]) -> dict[str, str]:
    """State a fact once if all the results share it, and otherwise once for each result."""
    by_name = {result.name: _origin_of(result) for result in results}
    facts = {}
    for label, first in by_name[results[0].name].items():
        if all(own[label] == first for own in by_name.values()):
            facts[label] = first
        else:
            facts |= {f"{label} of {name}": own[label] for name, own in by_name.items()}
    return {label: text for label, text in facts.items() if text}


def _origin_of(result: EvalResult) -> dict[str, str]:
    system = result.system
    return {
        "Model": system.get("model", ""),
        "Adapter": f"fingerprint {system['adapter']}" if "adapter" in system else "",
        "Settings": ", ".join(f"{key} {system[key]}" for key in SHOWN_SETTINGS if key in system),
        "Labels": "; ".join(result.labels),
        "Planner": system.get("planner", {}).get("model", ""),
        "Judge": "; ".join(map(str, result.judges)),
    }


def _document(results: Sequence[EvalResult], pairs: list[Comparison], published: bool) -> Document:
    pair = pairs[0] if pairs and len(results) == 2 else None
    shown = pair.sides if pair else {result.name: result for result in results}
    tables = [differences_table(pair), *seed_tables(pair)] if pair else []
    if published or (len(results) > 1 and not pair):
        ranking = leaderboard_document(results, published)
        (overview, *by_level), notes = ranking.tables, ranking.notes
        tables += [overview, *pairs_tables([] if pair else pairs), *by_level]
    else:
        tables += [metrics_table(labelled(n, each.labels), each.views) for n, each in shown.items()]
        notes = comparison_document(pair).notes if pair else notes_on(results, [results[0].views])
    # Counts that stand side by side must cover the same videos.
    counted = pair.judged_in_both if pair else shown
    items = (items_table(each, f"{name}: items by dimension") for name, each in counted.items())
    is_narrowed = any(counted[name].causes != each.causes for name, each in shown.items())
    scope = ", on the videos judged in both" if is_narrowed else ""
    causes, *items_of_each = (
        replace(table, title=table.title + scope) for table in (causes_table(counted), *items)
    )
    tables += [causes, *breakdown_tables(shown), *items_of_each]
    return Document(None, [], tables, notes, shared_marks(results))
