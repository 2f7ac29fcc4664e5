"""How well the student agrees with its teacher, beside what it would get without looking."""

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
    "before": "The model as it came",
    "after": "The distilled judge",
    "commonest": "Always the commonest answer",
    "commonest_by_question": "Each question's commonest answer",
}
NOTE = (
    "The last two rows never look at the video. A judge that does no better than they do has "
    "learnt the questions alone, and is useless as a reward."
)


def agreement_with_teacher(
    dataset: DistillDataset, students: Mapping[str, Sequence[Outcome]]
) -> Document:
    """On the unseen videos that the student judged both before and after."""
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
    for name, kinds in (("commonest", _nothing), ("commonest_by_question", _wording)):
        predicted[name] = list(
            map(_majority_baseline(dataset, kinds), (answer.item for answer in expected))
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
        "on {unseen_items:,} items of {unseen_videos:,} videos, of {unseen_tasks:,} tasks that "
        "it did not see.".format(**counts),
        NOTE,
    ]
    rows: list[list[Cell]] = [
        [TITLES[name], Number(row["kappa"], style=".3f"), Number(row["agreement"])]
        for name, row in metrics.items()
    ]
    table = Table(f"Agreement with {dataset.teacher.model}", ["", "Kappa", "Agree %"], rows)
    return Document({**metrics, **counts, "unjudged": failures, "notes": notes}, [], [table], notes)


def _nothing(_: Item) -> list[Hashable]:
    return [None]


def _wording(item: Item) -> list[Hashable]:
    """A question that training lacks is taken as any of its dimension."""
    return [item.question, item.dimension, None]


def _majority_baseline(
    dataset: DistillDataset, kinds: Callable[[Item], list[Hashable]]
) -> Callable[[Item], Verdict]:
    counts: dict[Hashable, Counter[Verdict]] = defaultdict(Counter)
    for answer in (answer for example in dataset.training for answer in example.answers):
        for kind in kinds(answer.item):
            counts[kind][answer.verdict] += 1
    return lambda item: next(counts[k] for k in kinds(item) if k in counts).most_common(1)[0][0]
