"""The default prompts. Any change to them changes the judges' identity and cache keys."""

import json

from labinstruct.data.task import Task
from labinstruct.files import digest

ROLE = (
    "You inspect videos of laboratory work. A video may look convincing and still show the "
    "procedure wrongly, so you report what the frames show and assume nothing."
)

RULES = """\
The {count} images above are the frames of one video, in order, {fps:g} to a second.

How to decide:
- "yes" needs visible evidence. That a question describes something, or that it would normally \
happen, is no evidence.
- "no" means that the frames show otherwise, or that the event plainly never takes place. That \
includes a question about order when one of its events is absent.
- "unjudgeable" means that the deciding detail is hidden, out of frame or too blurred, or that \
you are less than half sure.
- Take each question alone. A fault counts against the question that asks about it and no other.
- Compare objects and scene with the first frame. Moving hands, shadows and a moment behind \
something else are not changes.
- Awkward movement is not impossible movement. Fail physics only for what could not happen.
"""

WHOLE_CHECKLIST = """
Checklist:
{checklist}

Reply with one JSON object and nothing else. Give exactly one result for each qa_id:
{{"qa_results": [{{"qa_id": "<its id>", "rationale": "<what you saw, in one sentence>", \
"verdict": "<yes, no or unjudgeable>", "confidence": <0 to 1>}}]}}"""

ONE_QUESTION = "Question: {question}\nAnswer with one word: yes, no or unjudgeable."


class DefaultPrompt:
    fingerprint = digest(ROLE, RULES, WHOLE_CHECKLIST)
    is_papers = False
    result_keys = ("qa_id", "rationale", "verdict", "confidence")

    def texts(self, task: Task, count: int, fps: float) -> tuple[str, str]:
        """Return the system message, and the text that follows the frames."""
        checklist = WHOLE_CHECKLIST.format(checklist=checklist_json(task))
        return ROLE, RULES.format(count=count, fps=fps) + checklist


def checklist_json(task: Task) -> str:
    """The judge is never shown the instruction, the spec or the photo."""
    items = [item.model_dump(mode="json") for item in task.checklist]
    checklist = {"task_id": task.id, "task_level": task.level, "qa_items": items}
    return json.dumps(checklist, indent=2, ensure_ascii=False)
