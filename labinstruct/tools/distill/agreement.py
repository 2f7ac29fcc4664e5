"""The student's agreement with its teacher, beside two baselines that never see the video."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import fmean

from labinstruct.analysis.statistics import cohens_kappa
from labinstruct.data.task import Dimension, Item
from labinstruct.eval.summary import Number
from labinstruct.report.document import Cell, Document, Table
from labinstruct.reward.verdicts import Answer, Verdict
from labinstruct.tools.distill.dataset import DistillDataset

TITLES = {
    "before": "The base model",
    "after": "The distilled judge",
    "commonest": "Baseline: the most common answer",
    "commonest_by_question": "Baseline: each question's most common answer",
}
# The groups in which each baseline counts answers. A new question falls back to a wider group.
BASELINES: dict[str, Callable[[Item], list[Hashable]]] = {
    "commonest": lambda item: [None],
    "commonest_by_question": lambda item: [item.question, item.dimension, None],
}
NOT_LEARNT = (
    "The distilled judge does not beat the baselines, which never see the video, so `train` "
    "refuses it. Distil again with more rollouts, more --epochs, --audits, or --tune all."
)


def agreement_with_teacher(
    dataset: DistillDataset, students: Mapping[str, Sequence[Sequence[Answer]]]
) -> Document:
    """`students` has each student's answers about every test video."""
    expected = [answer for example in dataset.unseen for answer in example.answers]
    predicted = {
        name: [answer.verdict for answers in videos for answer in answers]
        for name, videos in students.items()
    }
    for name, groups_of in BASELINES.items():
        predicted[name] = _commonest(dataset, groups_of, [answer.item for answer in expected])

    metrics = {name: _measures(expected, verdicts) for name, verdicts in predicted.items()}
    kappas = {name: row["kappa"] or 0 for name, row in metrics.items()}
    has_learnt = kappas["after"] > max(kappas[name] for name in BASELINES)
    by_dimension = _by_dimension(expected, predicted["after"])
    counts = {
        "training_videos": len(dataset.training),
        "human_ratings": sum(example.teacher is None for example in dataset.training),
        "audit_clips": sum(example.variant is not None for example in dataset.training),
        "unseen_videos": len(dataset.unseen),
        "unseen_tasks": len({example.task.id for example in dataset.unseen}),
        "unseen_items": len(expected),
    }
    notes = [
        *filter(None, [dataset.teacher.caveat]),
        "Trained on {training_videos:,} videos, of which {audit_clips:,} are from audits and "
        "{human_ratings:,} were rated by people. Tested on {unseen_items:,} items of "
        "{unseen_videos:,} rollouts, from {unseen_tasks:,} tasks that were not in the training "
        "set.".format(**counts),
        *dataset.notes,
        *([] if has_learnt else [NOT_LEARNT]),
    ]
    rows: list[list[Cell]] = [
        [TITLES[name], Number(row["kappa"], style=".3f"), Number(row["agreement"])]
        for name, row in metrics.items()
    ]
    table = Table(f"Agreement with {dataset.teacher.model}", ["", "Kappa", "Agree %"], rows)
    json = {
        **metrics,
        "beats_baselines": has_learnt,
        "by_dimension": by_dimension,
        **counts,
        "unjudged": {},
        "notes": notes,
    }
    return Document(json, [], [table, _dimensions_table(by_dimension)], notes)


def _measures(expected: Sequence[Answer], verdicts: Sequence[Verdict]) -> dict[str, float | None]:
    pairs = [(a.verdict, verdict) for a, verdict in zip(expected, verdicts, strict=True)]
    agreement = 100 * fmean(a is b for a, b in pairs)
    return {"kappa": cohens_kappa(pairs), "agreement": agreement}


def _by_dimension(
    expected: Sequence[Answer], verdicts: Sequence[Verdict]
) -> dict[str, dict[str, float | None]]:
    """A good pooled kappa can hide a dimension in which the student is blind."""
    found = {}
    for dimension in Dimension:
        if own := [n for n, answer in enumerate(expected) if answer.item.dimension is dimension]:
            answers = [expected[n] for n in own]
            missed = sum(answer.verdict is not Verdict.YES for answer in answers)
            measures = _measures(answers, [verdicts[n] for n in own])
            found[dimension.value] = {"items": len(own), "missed": missed, **measures}
    return found


def _dimensions_table(by_dimension: Mapping[str, Mapping[str, float | None]]) -> Table:
    styles = {"kappa": ".3f", "agreement": ".1f", "items": ",.0f", "missed": ",.0f"}
    rows: list[list[Cell]] = [
        [name, *(Number(row[key], style=style) for key, style in styles.items())]
        for name, row in by_dimension.items()
    ]
    header = ["", "Kappa", "Agree %", "Items", "Teacher did not say yes"]
    return Table("The distilled judge, by dimension", header, rows)


def _commonest(
    dataset: DistillDataset, groups_of: Callable[[Item], list[Hashable]], items: Sequence[Item]
) -> list[Verdict]:
    """Predict the most common training verdict in the first of an item's groups that has one."""
    counts: dict[Hashable, Counter[Verdict]] = defaultdict(Counter)
    # An audit's clips fail far more often than the rollouts, on which the baselines are tested.
    rollouts = [example for example in dataset.training if example.variant is None]
    for answer in (answer for example in rollouts for answer in example.answers):
        for group in groups_of(answer.item):
            counts[group][answer.verdict] += 1
    groups = (next(key for key in groups_of(item) if key in counts) for item in items)
    return [counts[group].most_common(1)[0][0] for group in groups]
