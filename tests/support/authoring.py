"""A model that drafts by rote, and what is needed to run `author` against it."""

import re
import zlib

from labinstruct.benchmark.task import Dimension
from tests.support.data import reply
from tests.support.server import completion

STAGES = {
    "proposals": '{"proposals"',
    "instruction": '{"instruction"',
    "checklist": '{"items"',
    "spec": '{"title"',
    "reference": '{"qa_results"',
}


def stage_of(request):
    return next(stage for stage, form in STAGES.items() if form in request.text)


def draft(request):
    """Each draft depends on all that the model was shown, as a real one would."""
    mark = zlib.crc32(request.text.encode() + b"".join(request.jpegs))
    match stage_of(request):
        case "spec":
            least = int(re.search(r"must be (\d+) to", request.text)[1])
            action = {"action": "pours", "target_object": "red_beaker", "contact": "hand_object"}
            return {
                "title": f"Pouring {mark}",
                "discipline": "physics",
                "domain": ["liquid_handling", "measurement"],
                "scene": {"objects": [{"id": "red_beaker", "name": "red beaker"}]},
                "action_sequence": [dict(action) for _ in range(least)],
            }
        case "instruction":
            return {"instruction": f"The operator lifts beaker {mark} and pours all of it out."}
        case "checklist":
            item = {"importance": "critical", "question_zh": "对吗"}
            questions = ((kind, f"Is {kind} kept in {mark}?") for kind in Dimension)
            return {"items": [item | {"dimension": d, "question": q} for d, q in questions]}
        case "proposals":
            idea = {"objects": ["red_beaker"]}
            ideas = (("L1", "Tilt the beaker."), ("L2", "Rinse the beaker."))
            return {"proposals": [idea | {"level": n, "procedure": p} for n, p in ideas]}
    return reply(request.ids)


def by_rote(request):
    return completion(draft(request), usage=(100, 10))
