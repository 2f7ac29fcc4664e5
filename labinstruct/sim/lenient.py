"""Two judges with blind spots, for seeing what the audit and the alarm make of a bad one."""

from dataclasses import replace

from labinstruct.benchmark.task import Item, Task
from labinstruct.reward.verdicts import Answer, Verdict
from labinstruct.sim import questions
from labinstruct.sim.judge import SimJudge, answer_by
from labinstruct.sim.questions import EMPTY, FULL, Question
from labinstruct.sim.sight import Sight
from labinstruct.video.sampling import Frames

WORK = (questions.PIPETTED, questions.IN_ORDER, questions.FILLED, questions.EMPTIED)


class LenientJudge:
    """Sees what goes wrong, but takes it on trust that the work was done."""

    identity = SimJudge.identity.model_copy(update={"model": "sim-lenient"})

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        return [
            Answer(answer.item, Verdict.YES) if _is_among(answer.item, WORK) else answer
            for answer in SimJudge().answer(task, frames)
        ]


class LastFrameJudge:
    """Reads the last frame alone, and says yes to whatever that cannot show."""

    identity = SimJudge.identity.model_copy(update={"model": "sim-last-frame"})

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        sight = Sight(frames.images()[-1:])
        return [answer_by(AT_THE_END, item, sight) for item in task.checklist]


def _is_among(item: Item, kinds: tuple[Question, ...]) -> bool:
    return any(kind.beakers_in(item.question) is not None for kind in kinds)


AT_THE_END = [
    replace(questions.FILLED, holds=lambda sight, slot: sight.fill[-1, slot] > FULL),
    replace(questions.EMPTIED, holds=lambda sight, slot: sight.fill[-1, slot] < EMPTY),
    questions.SAME_BEAKERS,
    questions.DRY,
    *(replace(question, holds=lambda *_: True) for question in questions.QUESTIONS),
]
