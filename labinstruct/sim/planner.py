"""The planner of the simulated lab. Each step's questions come from its own words alone."""

import re
from typing import Any

from labinstruct.llm.replies import BadReply
from labinstruct.sim import questions
from labinstruct.sim.world import GLASS

STEP = re.compile(f"(fill|empty) the ({'|'.join(GLASS)}) beaker")
THROUGHOUT = (
    *(questions.SAME_BEAKERS, questions.ONE_PIPETTE, questions.SAME_WALL),
    *(questions.CAUSED, questions.DRY),
)


def plan(instruction: str) -> dict[str, Any]:
    return {"segments": [_segment(step) for step in instruction.split(" then ")]}


def _segment(step: str) -> dict[str, Any]:
    if not (match := STEP.fullmatch(step)):
        raise BadReply("the simulated planner knows only the simulated lab's instructions")
    verb, colour = match.groups()
    result = questions.FILLED if verb == "fill" else questions.EMPTIED
    items = [
        {"question": q.wording.format(colour), "dimension": q.dimension, "importance": q.importance}
        for q in (questions.PIPETTED, result, questions.OTHER_THREE_UNTOUCHED, *THROUGHOUT)
    ]
    return {"instruction": step, "questions": items}
