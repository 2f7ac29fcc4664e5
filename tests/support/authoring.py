"""A model that drafts by rote, and what is needed to run `author` against it."""

import base64
import io
import re
import zlib
from collections import Counter

from labinstruct import load_tasks
from labinstruct.data.task import Dimension
from tests.support.data import reply, scene
from tests.support.server import completion

# A drafted instruction is longer than what the tiny model reads by default.
LONG_TEXT = ("--rollout.text-tokens", 32, "--eval.text-tokens", 32)
STAGES = {
    "bench": '{"picture"',
    "check": '{"seen"',
    "steps": '{"steps"',
    "proposals": '{"proposals"',
    "instruction": '{"instruction"',
    "checklist": '{"items"',
    "spec": '{"title"',
    "reference": '{"qa_results"',
}


def stage_of(request):
    if "prompt" in request.body:
        return "image"
    return next(stage for stage, form in STAGES.items() if form in request.text)


def draft(request):
    """Each draft depends on all that the model was shown, as a real one would."""
    mark = zlib.crc32(request.text.encode() + b"".join(request.jpegs))
    match stage_of(request):
        case "bench":
            words = " ".join(f"w{mark + n}" for n in range(12))
            scenery = {"picture": f"A red beaker by {words}.", "objects": ["red beaker"]}
            return scenery | {"procedure": f"Pour beaker {mark}.", "title": f"Bench {mark}"}
        case "check":
            return {"missing": [], "begun": False, "realistic": True}
        case "steps":
            return {"steps": [{"first": 1, "last": 4, "work": "=Pours."}]}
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
    if stage_of(request) == "image":
        return picture(zlib.crc32(request.body["prompt"].encode()))
    return completion(draft(request), usage=(100, 10))


def by_the_pixels(request):
    """A judge whose verdicts differ within a group of rollouts."""
    return completion(reply(request.ids, q03=["yes", "no"][sum(map(sum, request.jpegs)) % 2]))


def picture(seed):
    scene(seed).save(file := io.BytesIO(), "PNG")
    return 200, {"data": [{"b64_json": base64.b64encode(file.getvalue()).decode()}]}


def run_author(cli, server, lab, *arguments):
    server.requests.clear()
    model = ["--model", "vlm", "--base-url", server.url, "--retries", 0]
    return cli("author", *arguments, "--out", lab, *model, "--json")


def asked(server):
    return Counter(map(stage_of, server.requests))


def tasks_in(lab):
    folders = {spec.parents[1] for spec in lab.glob("*/specs/*")}
    return {task.id: task for folder in folders for task in load_tasks(folder)}
