"""The student's agreement with its teacher, beside two baselines that never see the video."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import fmean

from labinstruct.benchmark.task import Item
from labinstruct.distill.dataset import DistillDataset
from labinstruct.eval.analysis.statistics import cohens_kappa
from labinstruct.eval.report.document import Cell, Document, Number, Table
from labinstruct.reward.evaluator import Outcome
from labinstruct.reward.verdicts import Failure, Verdict

TITLES = {
    "before": "The base model",
    "after": "The distilled judge",
    "commonest": "Baseline: the most common answer",
    "commonest_by_question": "Baseline: each question's most common answer",
}
NOTE = (
    "The two baselines never see the video. A judge that does not beat them has learnt only from "
    "the text of the questions, and is useless as a reward."
)


def agreement_with_teacher(
    dataset: DistillDataset, students: Mapping[str, Sequence[Outcome]]
) -> Document:
    """Measure agreement on the test videos that were judged both before and after training."""
    failures = {
        str(example.video): outcome.reason
        for outcomes in students.values()
        for example, outcome in zip(dataset.unseen, outcomes, strict=True)
        if isinstance(outcome, Failure)
    }
    judged = [n for n, example in enumerate(dataset.unseen) if str(example.video) not in failures]
    expected = [answer for n in judged for answer in dataset.unseen[n].answers]
    predicted = {
        name: [a.verdict for n in judged if isinstance(o := outcomes[n], list) for a in o]
        for name, outcomes in students.items()
    }
    for name, groups_of in (("commonest", _one_group), ("commonest_by_question", _question_groups)):
        predicted[name] = list(
            map(_majority_baseline(dataset, groups_of), (answer.item for answer in expected))
        )

    def measures(verdicts: Sequence[Verdict]) -> dict[str, float | None]:
        pairs = [(a.verdict, verdict) for a, verdict in zip(expected, verdicts, strict=True)]
        agreement = 100 * fmean(a is b for a, b in pairs) if pairs else None
        return {"kappa": cohens_kappa(pairs), "agreement": agreement}

    metrics = {name: measures(verdicts) for name, verdicts in predicted.items()}
    counts = {
        "training_videos": len(dataset.training),
        "human_ratings": sum(example.teacher is None for example in dataset.training),
        "unseen_videos": len(judged),
        "unseen_tasks": len({dataset.unseen[n].task.id for n in judged}),
        "unseen_items": len(expected),
    }
    notes = [
        *filter(None, [dataset.teacher.caveat]),
        "Trained on {training_videos:,} videos, {human_ratings:,} of them rated by people. Tested "
        "on {unseen_items:,} items of {unseen_videos:,} videos, from {unseen_tasks:,} tasks that "
        "were not in the training set.".format(**counts),
        *dataset.notes,
        NOTE,
    ]
    rows: list[list[Cell]] = [
        [TITLES[name], Number(row["kappa"], style=".3f"), Number(row["agreement"])]
        for name, row in metrics.items()
    ]
    table = Table(f"Agreement with {dataset.teacher.model}", ["", "Kappa", "Agree %"], rows)
    return Document({**metrics, **counts, "unjudged": failures, "notes": notes}, [], [table], notes)


def _one_group(_: Item) -> list[Hashable]:
    """Put all items in one group."""
    return [None]


def _question_groups(item: Item) -> list[Hashable]:
    """Group by question. For a new question, fall back to its dimension, then to all items."""
    return [item.question, item.dimension, None]


def _majority_baseline(
    dataset: DistillDataset, groups_of: Callable[[Item], list[Hashable]]
) -> Callable[[Item], Verdict]:
    """Predict the most common training verdict in the first of an item's groups that has one."""
    counts: dict[Hashable, Counter[Verdict]] = defaultdict(Counter)
    for answer in (answer for example in dataset.training for answer in example.answers):
        for group in groups_of(answer.item):
            counts[group][answer.verdict] += 1
    return lambda item: next(counts[k] for k in groups_of(item) if k in counts).most_common(1)[0][0]
