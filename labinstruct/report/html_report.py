"""Write report.html, with tables, charts and videos. It needs only its own folder, no network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from labinstruct.analysis.comparison import Comparison, can_be_paired, seeds_notes
from labinstruct.analysis.leaderboard import leaderboard
from labinstruct.data.task import Dimension, Level
from labinstruct.eval.causes import CAUSE_TITLES, effect_of
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import INTERVAL_NOTE
from labinstruct.report.best_of_tables import best_of_chart, curves_of, with_best_of
from labinstruct.report.charts import Chart
from labinstruct.report.document import Document, Table
from labinstruct.report.headlines import difference_headlines, score_headlines
from labinstruct.report.page_videos import PageVideos
from labinstruct.report.pages import (
    PageKind,
    PageOrigin,
    kind_of_folder,
    refuse_other_page,
    write_page,
)
from labinstruct.report.score_tables import (
    breakdown_tables,
    causes_table,
    items_table,
    judge_notes,
    metrics_table,
    notes_on,
)
from labinstruct.report.task_cards import median_card, task_cards

SHOWN_SETTINGS = ("steps", "guidance", "shift", "fps", "resolution")


@dataclass(frozen=True)
class Background:
    """What the top of a page says beyond what its results hold, such as a run's recipe."""

    facts: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    settings: Table | None = None


def write_report(
    page: Path,
    title: str,
    entries: Sequence[EvalResult],
    charts: Sequence[Chart] = (),
    published: bool = False,
    *,
    kind: PageKind | None = None,
    level: str | None = None,
    background: Background | None = None,
) -> None:
    """Show one model's scores, a paired comparison of two models, or a leaderboard of more."""
    names = tuple(entry.name for entry in entries)
    chosen = Level(level) if level else None
    origin = PageOrigin(
        kind=kind or _kind(page, entries),
        results=names,
        fingerprints=tuple(entry.fingerprint for entry in entries),
        level=chosen,
    )
    refuse_other_page(page, origin)  # before any video is copied
    background = background or Background()
    videos = PageVideos(page)
    cards = task_cards(entries, videos)

    pair = Comparison(*entries) if len(entries) == 2 and can_be_paired(*entries) else None
    document = _document(entries, pair, published)
    for name, best in curves_of(entries):
        document, charts = with_best_of(document, name, best), [*charts, best_of_chart(name, best)]
    headlines, example = [], None
    if pair:
        headlines, example = difference_headlines(pair), median_card(cards, pair.differences)
    elif len(entries) == 1:
        board = entries[0]
        headlines, example = score_headlines(board), median_card(cards, board.judged)

    # These are no caveats, and have their own places on the page.
    elsewhere = [*judge_notes(entry for entry in entries), INTERVAL_NOTE]
    notes = dict.fromkeys([*document.notes, *background.notes])
    write_page(
        page,
        "report.html.jinja",
        origin,
        title=title,
        models={name: name for name in names},
        pair=pair,
        headlines=headlines,
        example=example,
        facts=_facts(entries) | dict(background.facts),
        caveats=[note for note in notes if note not in elsewhere],
        interval_note=INTERVAL_NOTE if INTERVAL_NOTE in notes else "",
        document=document,
        charts=[chart for chart in charts if any(chart.lines.values())],
        settings=background.settings,
        first_seeds={e.name: e.seeds[0].name for e in entries if e.seeds},
        cards=cards,
        dimensions={dimension.name: dimension.value for dimension in Dimension},
        causes=CAUSE_TITLES | {"unjudged": "Unjudged"},
        effect_of=effect_of,
    )
    videos.remove_unused()


def _kind(page: Path, entries: Sequence[EvalResult]) -> PageKind:
    folders = [entry.videos and entry.videos.parent.resolve() for entry in entries]
    if folders == [page.parent.resolve()] and kind_of_folder(page.parent) is PageKind.EVALUATION:
        return PageKind.EVALUATION
    return PageKind.REPORT


def _facts(entries: Sequence[EvalResult]) -> dict[str, str]:
    """State a fact once if all the results share it, and otherwise once for each result."""
    by_name = {entry.name: _origin_of(entry) for entry in entries}
    facts = {}
    for label, first in by_name[entries[0].name].items():
        if all(own[label] == first for own in by_name.values()):
            facts[label] = first
        else:
            facts |= {f"{label} of {name}": own[label] for name, own in by_name.items()}
    return {label: text for label, text in facts.items() if text}


def _origin_of(board: EvalResult) -> dict[str, str]:
    system = board.system
    return {
        "Model": system.get("model", ""),
        "Adapter": f"fingerprint {system['adapter']}" if "adapter" in system else "",
        "Settings": ", ".join(f"{key} {system[key]}" for key in SHOWN_SETTINGS if key in system),
        "Judge": "; ".join(map(str, board.judges)),
    }


def _document(entries: Sequence[EvalResult], pair: Comparison | None, published: bool) -> Document:
    boards = {entry.name: entry for entry in entries}
    contaminated = any(board.is_contaminated for board in boards.values())
    notes: Sequence[str] = pair.notes if pair else [*notes_on(entries), *seeds_notes(entries)]
    tables, scope = [], ""
    if pair:
        # Tables that stand side by side must cover the same videos.
        if any(b.causes != pair.boards[name].causes for name, b in boards.items()):
            boards, scope = pair.boards, ", on the videos judged in both"
        tables.append(pair.differences_table())
    if published or (len(entries) > 1 and not pair):
        ranking = leaderboard(entries, published)
        tables, notes = [*tables, *ranking.tables], ranking.notes
    else:
        tables += [metrics_table(name + scope, board.views) for name, board in boards.items()]
    details = [causes_table(boards), *breakdown_tables(boards)]
    details += [items_table(board, f"{name}: items by dimension") for name, board in boards.items()]
    tables += [replace(table, title=table.title + scope) for table in details]
    return Document(None, [], tables, notes, contaminated=contaminated)
