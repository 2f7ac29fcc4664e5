"""How well the student agrees with its teacher, beside what it would get without looking."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import fmean

from labinstruct.benchmark.task import Item
from labinstruct.distill.lessons import Lessons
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


def agreement_with_teacher(lessons: Lessons, students: Mapping[str, Sequence[Outcome]]) -> Document:
    """On the unseen videos that the student judged both before and after."""
    failures = {
        str(lesson.video): outcome.reason
        for outcomes in students.values()
        for lesson, outcome in zip(lessons.unseen, outcomes, strict=True)
        if isinstance(outcome, Failure)
    }
    judged = [n for n, lesson in enumerate(lessons.unseen) if str(lesson.video) not in failures]
    taught = [answer for n in judged for answer in lessons.unseen[n].answers]
    said = {
        name: [a.verdict for n in judged if isinstance(o := outcomes[n], list) for a in o]
        for name, outcomes in students.items()
    }
    for name, kinds in (("commonest", _nothing), ("commonest_by_question", _wording)):
        said[name] = list(map(_blind_guess(lessons, kinds), (answer.item for answer in taught)))

    def measures(verdicts: Sequence[Verdict]) -> dict[str, float | None]:
        pairs = [(a.verdict, verdict) for a, verdict in zip(taught, verdicts, strict=True)]
        agreement = 100 * fmean(a is b for a, b in pairs) if pairs else None
        return {"kappa": cohens_kappa(pairs), "agreement": agreement}

    figures = {name: measures(verdicts) for name, verdicts in said.items()}
    counts = {
        "training_videos": len(lessons.training),
        "human_ratings": sum(lesson.teacher is None for lesson in lessons.training),
        "unseen_videos": len(judged),
        "unseen_tasks": len({lessons.unseen[n].task.id for n in judged}),
        "unseen_items": len(taught),
    }
    notes = [
        *filter(None, [lessons.teacher.caveat]),
        "Trained on {training_videos:,} videos, {human_ratings:,} of them rated by people. Tested "
        "on {unseen_items:,} items of {unseen_videos:,} videos, of {unseen_tasks:,} tasks that "
        "it did not see.".format(**counts),
        NOTE,
    ]
    rows: list[list[Cell]] = [
        [TITLES[name], Number(row["kappa"], style=".3f"), Number(row["agreement"])]
        for name, row in figures.items()
    ]
    table = Table(f"Agreement with {lessons.teacher.model}", ["", "Kappa", "Agree %"], rows)
    return Document({**figures, **counts, "unjudged": failures, "notes": notes}, [], [table], notes)


def _nothing(_: Item) -> list[Hashable]:
    return [None]


def _wording(item: Item) -> list[Hashable]:
    """A question that training lacks is taken as any of its dimension."""
    return [item.question, item.dimension, None]


def _blind_guess(
    lessons: Lessons, kinds: Callable[[Item], list[Hashable]]
) -> Callable[[Item], Verdict]:
    counts: dict[Hashable, Counter[Verdict]] = defaultdict(Counter)
    for answer in (answer for lesson in lessons.training for answer in lesson.answers):
        for kind in kinds(answer.item):
            counts[kind][answer.verdict] += 1
    return lambda item: next(counts[k] for k in kinds(item) if k in counts).most_common(1)[0][0]
