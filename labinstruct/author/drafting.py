"""The four things that a model drafts, each with what it is shown and what it must give."""

import json
from collections.abc import Sequence
from typing import Any

from labinstruct.author import prompts
from labinstruct.author.briefs import Brief
from labinstruct.author.documents import (
    ACTIONS,
    Proposals,
    Spec,
    checklist_faults,
    instruction_faults,
)
from labinstruct.author.writer import Writer
from labinstruct.benchmark.folder import ChecklistFile
from labinstruct.benchmark.task import Level
from labinstruct.errors import InputError
from labinstruct.schema import Record, validate

QUESTIONS = {Level.L1: (6, 15), Level.L2: (10, 20)}
REPLY = "the reply"


class Instruction(Record):
    instruction: str


def spec(writer: Writer, brief: Brief, photo: bytes, frames: Sequence[bytes]) -> dict[str, Any]:
    """Where the brief gives no level, the number of actions does."""

    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        drafted = validate(Spec, reply | {"split": Level.L1}, REPLY)
        by_count = Level.L1 if len(drafted.action_sequence) in ACTIONS[Level.L1] else Level.L2
        given = {"split": brief.level or by_count, "discipline": brief.discipline}
        drafted = drafted.model_copy(update={key: value for key, value in given.items() if value})
        _refuse(drafted.faults())
        return drafted.model_dump(mode="json") | {"drafted_by": writer.model}

    if frames:
        remark = brief.note or brief.instruction
        situation = prompts.FROM_CLIP.format(count=len(frames))
    else:
        remark = brief.note if brief.instruction else ""
        situation = prompts.FROM_PHOTO.format(procedure=brief.instruction or brief.note)
    situation += prompts.NOTE.format(note=remark) * bool(remark)
    counts = [count for level in Level if brief.level in (None, level) for count in ACTIONS[level]]
    actions = prompts.ACTIONS.format(least=counts[0], most=counts[-1])
    prompt = prompts.SPEC.format(situation=situation, actions=actions)
    return writer.write(prompt, [photo, *frames], accept)


def instruction(writer: Writer, spec: Spec) -> str:
    def accept(reply: dict[str, Any]) -> str:
        text = " ".join(validate(Instruction, reply, REPLY).instruction.split())
        _refuse(instruction_faults(text, spec))
        return text

    record = spec.model_dump_json(exclude={"drafted_by"}, indent=1)
    return writer.write(prompts.INSTRUCTION.format(spec=record), [], accept)


def checklist(writer: Writer, instruction: str, level: Level) -> dict[str, Any]:
    """From the instruction alone, so that it asks for nothing that only the reference did."""

    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        items = _numbered(reply, "items", "qa_id", "q{:02}")
        drafted = validate(ChecklistFile, {"items": items}, REPLY)
        _refuse(checklist_faults(drafted))
        return {"items": drafted.model_dump(mode="json")["items"], "drafted_by": writer.model}

    least, most = QUESTIONS[level]
    prompt = prompts.CHECKLIST.format(instruction=instruction, least=least, most=most)
    return writer.write(prompt, [], accept)


def proposals(writer: Writer, spec: Spec, photo: bytes, count: int) -> dict[str, Any]:
    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        listed = _numbered(reply, "proposals", "name", "p{}")
        drafted = validate(Proposals, {"proposals": listed}, REPLY)
        _refuse(drafted.faults(spec, count))
        return drafted.model_dump(mode="json")

    scene = json.dumps(spec.scene.model_dump(mode="json"), ensure_ascii=False)
    prompt = prompts.PROPOSALS.format(scene=scene, title=spec.title, count=count)
    return writer.write(prompt, [photo], accept)


def _numbered(reply: dict[str, Any], key: str, field: str, form: str) -> list[dict[str, Any]]:
    entries = reply.get(key)
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InputError(f'"{key}" must be a list of objects.')
    return [entry | {field: form.format(number)} for number, entry in enumerate(entries, 1)]


def _refuse(faults: Sequence[str]) -> None:
    if faults:
        raise InputError("\n".join(faults))
