"""A judge for the simulated lab. Like a real one, it gets the pixels and the question alone."""

from collections.abc import Sequence

from labinstruct.benchmark.task import Item, Task
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdicts import Answer, JudgeError, Verdict
from labinstruct.sim.questions import QUESTIONS, Question
from labinstruct.sim.sight import NotInView, Sight
from labinstruct.video.sampling import Frames


class SimJudge:
    identity = Identity(
        model="sim",
        simulated=True,
        caveat="Simulated lab: these figures are not LabInstruct benchmark results.",
    )

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        sight = Sight(frames.images())
        return [answer_by(QUESTIONS, item, sight) for item in task.checklist]


def answer_by(rules: Sequence[Question], item: Item, sight: Sight) -> Answer:
    for question in rules:
        if (colours := question.beakers_in(item.question)) is not None:
            try:
                holds = question.holds(sight, *map(sight.slot_of, colours))
            except NotInView as error:
                return Answer(item, Verdict.UNJUDGEABLE, rationale=str(error))
            return Answer(item, Verdict.YES if holds else Verdict.NO)
    raise JudgeError(
        f"the simulated judge knows only the simulated lab's questions, and {item.qa_id} is not one"
    )
