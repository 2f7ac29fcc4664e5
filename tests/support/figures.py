"""Hold the figures that commands print or store, in any form, against the true ones."""

import json
import re
from functools import partial
from statistics import fmean

from pytest import approx

from tests.support.true_scores import VIEWS, Difference, in_view, rank

TITLES = {"Level 1": "L1", "Level 2": "L2", "Pooled": "pooled"}
HEADLINE = re.compile(r'"headline">\s*<span class="soft">(.*?)</span>\s*<b.*?>(.*?)</b>')


def close_to(value):
    return value if value is None else approx(value, abs=1e-6)


def shown_score(truth, view):
    """Return what a table may show: the mean if its bounds are within a point, or else those."""
    low, high = truth.bounds(view)
    return [truth.mean(view)["overall"]] if high - low <= 1 else [low, high]


def shown_difference(difference, view):
    judged, total = (len(in_view(tasks, view)) for tasks in (difference.by_task, difference.tasks))
    has_enough = 3 * judged >= 2 * total
    return [difference.mean(view)["overall"]] if has_enough else difference.bounds(view)


def check_cells(cells, true_figures):
    """`cells` has a text for each view, and `true_figures` gives the figures of a view."""
    assert cells
    for view, text in cells.items():
        figures = [float(figure) for figure in text.partition(" [")[0].split(" to ")]
        assert figures == approx(true_figures(view), abs=0.051), view


def table_in(text):
    """Return the first printed table, by the first word of a row and then by the column."""
    header, _, *rows = (re.split(r"\s{2,}", line.strip()) for line in _first_table(text))
    columns = [TITLES.get(title, title) for title in header]
    return {row[0].partition(" (")[0]: dict(zip(columns, row[1:], strict=True)) for row in rows}


def _first_table(text):
    return re.split(r"\n *\n", text)[1].splitlines()


def headlines_in(page):
    return {TITLES[title]: text for title, text in HEADLINE.findall(page.read_text())}


def check_means(document, truth):
    assert document["tasks"].keys() == truth.by_task.keys()
    for task, metrics in truth.by_task.items():
        assert document["tasks"][task] == close_to(metrics), task
    assert document["coverage"] == {"judged": len(truth.by_task), "total": len(truth.tasks)}


def check_scores(text, truth):
    """Check scores.json, or what `score` or `eval` printed."""
    is_unchecked = not all(verdict.is_checked for verdict in truth.verdicts)
    if not text.startswith("{"):
        check_cells(table_in(text)["Overall"], partial(shown_score, truth))
        assert "unchecked" in text.splitlines()[0] or not is_unchecked
        return
    scores = json.loads(text)
    check_means(scores, truth)
    for view in VIEWS:
        assert scores[view] == close_to(truth.mean(view))
        assert scores["bounds"][view] == close_to(truth.bounds(view))
    assert ("unchecked" in scores["labels"]) >= is_unchecked


def check_comparison(text, difference):
    sides = {"A": difference.first, "B": difference.second}
    assert 3 * len(difference.by_task) >= 2 * len(difference.tasks), "too few tasks are left"
    if not text.startswith("{"):
        table = table_in(text)
        check_cells(table["Difference"], partial(shown_difference, difference))
        for name, side in sides.items():
            check_cells(table[name], partial(shown_score, side.on(difference.tasks)))
        return
    comparison = json.loads(text)
    check_means(comparison, difference)
    for view in VIEWS:
        stands = difference.bounds(view) and len(shown_difference(difference, view)) == 1
        assert comparison[view] == close_to(difference.mean(view) if stands else None)
        assert comparison["bounds"][view] == close_to(difference.bounds(view))


def check_leaderboard(text, rows):
    """`rows` has the truth of each row, by its name."""

    def shown_views(row):
        levels = [level for level in VIEWS[:2] if in_view(row.asked, level)]
        return VIEWS if len(levels) == 2 else levels

    ranked = [view for view in VIEWS if all(view in shown_views(row) for row in rows.values())]
    for name, truth in rows.items():
        places = [rank(truth, rows.values(), view) for view in ranked]
        mean_rank = fmean(places) if places and all(places) else None
        if not text.startswith("{"):
            row = table_in(text)[name]
            cells = {view: row[view] for view in shown_views(truth)}
            check_cells(cells, partial(shown_score, truth))
            [printed] = [text for title, text in row.items() if "rank" in title.lower()]
            assert printed == (f"{mean_rank:.2f}" if mean_rank else "n/a")
            continue
        [row] = [row for row in json.loads(text)["models"] if row["model"] == name]
        assert row["mean_rank"] == close_to(mean_rank)
        for view in VIEWS:
            stands = truth.bounds(view) and len(shown_score(truth, view)) == 1
            assert row[view] == close_to(truth.mean(view) if stands else None)
            assert row["bounds"][view] == close_to(truth.bounds(view))


def check_best_of(file, truth):
    best = json.loads(file.read_text())["best_of"]
    check_means(best, truth)
    assert best["bounds"] == {view: close_to(truth.bounds(view)) for view in VIEWS}


def check_report(page, truths):
    """A page leads with one result's scores, or with the difference of two that can be paired."""
    if len(truths) == 1:
        check_cells(headlines_in(page), partial(shown_score, truths[0]))
    elif headlines := headlines_in(page):
        check_cells(headlines, partial(shown_difference, Difference(*truths)))


def check_card(card, before, after):
    for name, truth in {"before training": before, "this adapter": after}.items():
        cells = re.search(rf"^\| {name} \| (.*) \| \S+ \|$", card, re.MULTILINE)[1].split(" | ")
        check_cells(dict(zip(VIEWS, cells, strict=True)), partial(shown_score, truth))
