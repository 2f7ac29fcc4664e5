"""Ask the model for a spec, an instruction, a checklist or proposals, and validate its reply."""

import json
from collections.abc import Sequence
from typing import Any

from labinstruct.author import prompts
from labinstruct.author.documents import (
    ACTIONS,
    Proposals,
    Spec,
    checklist_violations,
    instruction_violations,
)
from labinstruct.author.inputs import TaskInput
from labinstruct.author.writer import Writer
from labinstruct.benchmark.folder import ChecklistFile
from labinstruct.benchmark.task import Level
from labinstruct.errors import InputError
from labinstruct.schema import Record, validate

QUESTIONS = {Level.L1: (6, 15), Level.L2: (10, 20)}
REPLY = "the reply"


class Instruction(Record):
    instruction: str


def request_spec(
    writer: Writer, task_input: TaskInput, photo: bytes, frames: Sequence[bytes]
) -> dict[str, Any]:
    """If the user gave no level, the number of actions decides it."""

    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        drafted = validate(Spec, reply | {"split": Level.L1}, REPLY)
        by_count = Level.L1 if len(drafted.action_sequence) in ACTIONS[Level.L1] else Level.L2
        given = {"split": task_input.level or by_count, "discipline": task_input.discipline}
        drafted = drafted.model_copy(update={key: value for key, value in given.items() if value})
        _raise_if_any(drafted.violations())
        return drafted.model_dump(mode="json") | {"drafted_by": writer.model}

    if frames:
        remark = task_input.note or task_input.instruction
        situation = prompts.FROM_CLIP.format(count=len(frames))
    else:
        remark = task_input.note if task_input.instruction else ""
        situation = prompts.FROM_PHOTO.format(procedure=task_input.instruction or task_input.note)
    if remark:
        situation += prompts.NOTE.format(note=remark)
    counts = [
        count for level in Level if task_input.level in (None, level) for count in ACTIONS[level]
    ]
    actions = prompts.ACTIONS.format(least=counts[0], most=counts[-1])
    prompt = prompts.SPEC.format(situation=situation, actions=actions)
    return writer.write(prompt, [photo, *frames], accept)


def request_instruction(writer: Writer, spec: Spec) -> str:
    def accept(reply: dict[str, Any]) -> str:
        text = " ".join(validate(Instruction, reply, REPLY).instruction.split())
        _raise_if_any(instruction_violations(text, spec))
        return text

    record = spec.model_dump_json(exclude={"drafted_by"}, indent=1)
    return writer.write(prompts.INSTRUCTION.format(spec=record), [], accept)


def request_checklist(writer: Writer, instruction: str, level: Level) -> dict[str, Any]:
    """The model sees only the instruction, so it cannot ask for details of the reference clip."""

    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        items = _numbered(reply, "items", "qa_id", "q{:02}")
        drafted = validate(ChecklistFile, {"items": items}, REPLY)
        _raise_if_any(checklist_violations(drafted))
        return {"items": drafted.model_dump(mode="json")["items"], "drafted_by": writer.model}

    least, most = QUESTIONS[level]
    prompt = prompts.CHECKLIST.format(instruction=instruction, least=least, most=most)
    return writer.write(prompt, [], accept)


def request_proposals(writer: Writer, spec: Spec, photo: bytes, count: int) -> dict[str, Any]:
    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        listed = _numbered(reply, "proposals", "name", "p{}")
        drafted = validate(Proposals, {"proposals": listed}, REPLY)
        _raise_if_any(drafted.violations(spec, count))
        return drafted.model_dump(mode="json")

    scene = json.dumps(spec.scene.model_dump(mode="json"), ensure_ascii=False)
    prompt = prompts.PROPOSALS.format(scene=scene, title=spec.title, count=count)
    return writer.write(prompt, [photo], accept)


def _numbered(reply: dict[str, Any], key: str, field: str, form: str) -> list[dict[str, Any]]:
    entries = reply.get(key)
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InputError(f'"{key}" must be a list of objects.')
    return [entry | {field: form.format(number)} for number, entry in enumerate(entries, 1)]


def _raise_if_any(violations: Sequence[str]) -> None:
    if violations:
        raise InputError("\n".join(violations))
