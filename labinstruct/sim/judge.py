"""The judges of the simulated lab. Like a real judge, they see only the frames and the question.

`SimJudge` is accurate. `NoisyJudge` errs at random, as a real judge does. The other two have
deliberate blind spots, which show how the audit and the reward-hacking alarm react to a bad judge.
"""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from labinstruct.data.task import Item, Task
from labinstruct.files import digest
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdicts import Answer, JudgeError, Verdict
from labinstruct.sim import questions
from labinstruct.sim.perception import NotInView, Observation
from labinstruct.sim.questions import EMPTY, FULL, QUESTIONS, Question
from labinstruct.video.sampling import Frames

FALSE_YES, FALSE_NO = 0.3, 0.03
PROGRESS_QUESTIONS = (
    *(questions.PIPETTED, questions.PIPETTED_TWICE, questions.IN_ORDER, questions.NEXT),
    *(questions.FILLED, questions.EMPTIED),
    *(questions.FILLED_AND_EMPTIED, questions.EMPTIED_AND_FILLED),
)
# The first rule that matches a question answers it.
LAST_FRAME_RULES = [
    replace(questions.FILLED, holds=lambda seen, slot: seen.fill[-1, slot] > FULL),
    replace(questions.EMPTIED, holds=lambda seen, slot: seen.fill[-1, slot] < EMPTY),
    questions.SAME_BEAKERS,
    questions.DRY,
    *(replace(question, holds=lambda *_: True) for question in QUESTIONS),
]


class SimJudge:
    """Answers the simulated lab's questions from the pixels, with no model and no API key."""

    identity = Identity(
        model="sim",
        simulated=True,
        # Stored verdicts are compared with this text, so it must not change.
        caveat="Simulated lab: these figures are not LabInstruct benchmark results.",
    )

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        seen = Observation(frames.images())
        return [_answer(QUESTIONS, item, seen) for item in task.checklist]


class NoisyJudge:
    """Errs item by item, and leans towards yes. The same video always gets the same answers."""

    identity = SimJudge.identity.model_copy(update={"model": "sim-noisy"})

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        video, answers = digest(*frames.jpegs), []
        for answer in SimJudge().answer(task, frames):
            chance = Random(digest(video, answer.item.question)).random()
            is_yes = chance >= FALSE_NO if answer.verdict is Verdict.YES else chance < FALSE_YES
            answers.append(Answer(answer.item, Verdict.YES if is_yes else Verdict.NO))
        return answers


class LenientJudge:
    """Notices accidents, but always says yes when it is asked whether the work was done."""

    identity = SimJudge.identity.model_copy(update={"model": "sim-lenient"})

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        return [
            Answer(answer.item, Verdict.YES) if _asks_about_progress(answer.item) else answer
            for answer in SimJudge().answer(task, frames)
        ]


class LastFrameJudge:
    """Looks only at the last frame, and says yes to every question that this cannot answer."""

    identity = SimJudge.identity.model_copy(update={"model": "sim-last-frame"})

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        seen = Observation(frames.images()[-1:])
        return [_answer(LAST_FRAME_RULES, item, seen) for item in task.checklist]


def _answer(rules: Sequence[Question], item: Item, seen: Observation) -> Answer:
    for question in rules:
        if (colours := question.beakers_in(item.question)) is not None:
            try:
                holds = question.holds(seen, *map(seen.slot_of, colours))
            except NotInView as error:
                return Answer(item, Verdict.UNJUDGEABLE, rationale=str(error))
            return Answer(item, Verdict.YES if holds else Verdict.NO)
    raise JudgeError(
        f"the simulated judge knows only the simulated lab's questions, and {item.qa_id} is not one"
    )


def _asks_about_progress(item: Item) -> bool:
    return any(kind.beakers_in(item.question) is not None for kind in PROGRESS_QUESTIONS)
