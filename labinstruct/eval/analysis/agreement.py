"""How well two judges agree: on the order of models, and item by item."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeAlias

from labinstruct.benchmark.coverage import describe_coverage, is_whole_benchmark
from labinstruct.benchmark.task import Dimension
from labinstruct.caveats import texts
from labinstruct.errors import InputError
from labinstruct.eval.analysis.comparison import shared_tasks
from labinstruct.eval.analysis.published import CREDIT, HUMAN, VLM, published_models
from labinstruct.eval.analysis.statistics import cohens_kappa, pearson, ranks, spearman
from labinstruct.eval.entries import Entry
from labinstruct.eval.judging import find_video
from labinstruct.eval.rating_study import model_folder_name
from labinstruct.eval.report.document import Cell, Document, Number, Record, Table
from labinstruct.eval.samples import Sample, sample_folder
from labinstruct.eval.summary import VIEW_TITLES, VIEWS
from labinstruct.files import sampled_digest
from labinstruct.reward.verdicts import Answer, Verdict
from labinstruct.schema import fold

MIN_MODELS = 3
SCORE_COLUMNS = {
    "count": ("Pairs", ".0f"),
    "pearson": ("Pearson", ".3f"),
    "spearman": ("Spearman", ".3f"),
    "mae": ("MAE", ".2f"),
    "max_rank_shift": ("Max rank shift", "g"),
    "top3_overlap": ("Top 3 shared", ".0f"),
}
ITEM_COLUMNS = {
    "count": ("Items", ".0f"),
    "agreement": ("Agree %", ".1f"),
    "kappa": ("Kappa", ".3f"),
    "first_yes": ("First yes %", ".1f"),
    "second_yes": ("Second yes %", ".1f"),
    "leniency": ("Leniency", "+.1f"),
}

Measures: TypeAlias = dict[str, float | None]
Pair: TypeAlias = tuple[Sample, Sample]


def published_agreement() -> Document:
    def overalls(view: str) -> list[tuple[float, float]]:
        sides = (
            [m.views[j][view].number().value or 0 for m in published_models()] for j in (VLM, HUMAN)
        )
        return list(zip(*sides, strict=True))

    views = {view: _on_scores(overalls(view), of_models=True) for view in VIEWS}
    table = _table(f"Published: {VLM} against people, on models' Overall", views, SCORE_COLUMNS)
    json = {**views, "over": "models", "notes": [CREDIT]}
    return Document(json, _records("models", views), [table], [CREDIT])


def agreement(first: Sequence[Entry], second: Sequence[Entry]) -> Document:
    """Each side holds one judge's verdicts, on one model or on several."""
    models = match_models(first, second)
    by_model = [paired_videos(*entries) for entries in models]
    videos = [pair for pairs in by_model for pair in pairs]
    of_models = len(models) >= MIN_MODELS
    over = "models" if of_models else "videos"
    units = by_model if of_models else [[pair] for pair in videos]
    views = {view: _on_scores(_overalls(units, view), of_models) for view in VIEWS}
    answers = [both for a, b in videos for both in zip(a.answers, b.answers, strict=True)]
    items = {"All": _on_items(answers)} | {
        dimension.value: _on_items(
            [both for both in answers if both[0].item.dimension is dimension]
        )
        for dimension in Dimension
    }

    tasks = list({a.task.id: a.task for a, _ in videos}.values())
    coverage = {
        "judged": sum(len({a.name for a, _ in pairs}) for pairs in by_model),
        "total": sum(len({sample.name for sample in a.board.samples}) for a, _ in models),
    }
    judges = [
        "; ".join(dict.fromkeys(str(j) for e in side for j in e.board.judges))
        for side in (first, second)
    ]
    notes = [
        *texts(caveat for e in (*first, *second) for caveat in e.board.judge_caveats),
        *texts(caveat for e in (*first, *second) for caveat in e.board.caveats),
        *[describe_coverage(tasks)] * (not is_whole_benchmark(tasks)),
        "Videos judged by both: {judged} of {total}".format(**coverage)
        + f", of {', '.join(a.name for a, _ in models)}.",
        f"First judge: {judges[0]}. Second: {judges[1]}.",
        "Leniency is the first judge's share of yes minus the second's.",
    ]
    json = {
        **views,
        "over": over,
        "items": items["All"],
        "dimensions": {dimension.value: items[dimension] for dimension in Dimension},
        "coverage": coverage,
        "notes": notes,
    }
    tables = [
        _table("Item by item", items, ITEM_COLUMNS),
        _table(f"On {over}' Overall", views, SCORE_COLUMNS),
    ]
    records = _records("items", items) + _records(over, views)
    contaminated = any(entry.board.is_contaminated for entry in (*first, *second))
    return Document(json, records, tables, notes, not is_whole_benchmark(tasks), contaminated)


def match_models(first: Sequence[Entry], second: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    if len(first) == len(second) == 1:
        return [(first[0], second[0])]
    pairs = [
        (a, b)
        for a in first
        for b in second
        if fold(model_folder_name(a.name)) == fold(model_folder_name(b.name))
    ]
    if not pairs:
        names = (", ".join(entry.name for entry in side) for side in (first, second))
        raise InputError(
            "No model is on both sides: {} against {}. Choose one on each, as PATH:MODEL.".format(
                *names
            )
        )
    return pairs


def paired_videos(first: Entry, second: Entry) -> list[Pair]:
    """A video that several people rated is in a pair for each."""
    shared_tasks(first, second)
    others = defaultdict(list)
    for sample in filter(lambda sample: sample.answers, second.board.samples):
        others[sample.name].append(sample)
    pairs = [(s, other) for s in first.board.samples if s.answers for other in others[s.name]]
    if first.digests or second.digests:
        for sample, _ in pairs:
            _refuse_other_video(sample, first, second)
    return pairs


def _refuse_other_video(sample: Sample, first: Entry, second: Entry) -> None:
    def digest(entry: Entry) -> str | None:
        video = entry.videos and find_video(sample_folder(entry.videos, sample.number), sample.task)
        return (
            sampled_digest(video) if video and video.is_file() else entry.digests.get(sample.name)
        )

    if len({digest(first), digest(second)} - {None}) > 1:
        raise InputError(
            f"{first.name} and {second.name} have different videos of {sample.name}. "
            "Name the result that was rated."
        )


def _overalls(units: Sequence[Sequence[Pair]], view: str) -> list[tuple[float, float]]:
    """Each judge's mean over the same videos, for each unit that has some in this view."""

    def mean(pairs: Sequence[Pair], side: int) -> float:
        return fmean((pair[side].metrics or {})["overall"] for pair in pairs)

    seen = ([pair for pair in unit if view in ("pooled", pair[0].task.level)] for unit in units)
    return [(mean(pairs, 0), mean(pairs, 1)) for pairs in seen if pairs]


def _on_scores(pairs: Sequence[tuple[float, float]], of_models: bool) -> Measures:
    measures: Measures = dict.fromkeys(SCORE_COLUMNS) | {"count": len(pairs)}
    if pairs:
        first, second = zip(*pairs, strict=True)
        measures |= {"pearson": pearson(first, second), "spearman": spearman(first, second)}
        measures["mae"] = fmean(abs(a - b) for a, b in pairs)
        if of_models:
            places = list(zip(ranks(first), ranks(second), strict=True))
            measures["max_rank_shift"] = max(abs(a - b) for a, b in places)
            measures["top3_overlap"] = min(3, sum(max(both) <= 3 for both in places))
    return measures


def _on_items(pairs: Sequence[tuple[Answer, Answer]]) -> Measures:
    if not (verdicts := [(a.verdict, b.verdict) for a, b in pairs]):
        return dict.fromkeys(ITEM_COLUMNS) | {"count": 0}
    first, second = (100 * fmean(both[side] is Verdict.YES for both in verdicts) for side in (0, 1))
    return {
        "count": len(verdicts),
        "agreement": 100 * fmean(a is b for a, b in verdicts),
        "kappa": cohens_kappa(verdicts),
        "first_yes": first,
        "second_yes": second,
        "leniency": first - second,
    }


def _table(
    title: str, rows: Mapping[str, Measures], columns: Mapping[str, tuple[str, str]]
) -> Table:
    cells: list[list[Cell]] = [
        [
            VIEW_TITLES.get(name, name),
            *(Number(row[key], style=s) for key, (_, s) in columns.items()),
        ]
        for name, row in rows.items()
    ]
    return Table(title, ["", *(heading for heading, _ in columns.values())], cells)


def _records(over: str, rows: Mapping[str, Measures]) -> list[Record]:
    return [{"over": over, "group": name, **measures} for name, measures in rows.items()]
