"""Ask the model for a spec, an instruction, a checklist or proposals, and validate its reply."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from labinstruct.data.task import Level
from labinstruct.schema import Record, validate
from labinstruct.tools.author import prompts
from labinstruct.tools.author.documents import (
    ACTIONS,
    Proposals,
    Spec,
    checklist_violations,
    instruction_violations,
    level_by_length,
    numbered,
    numbered_checklist,
    raise_if_any,
)
from labinstruct.tools.author.inputs import TaskInput
from labinstruct.tools.author.official_prompts import OfficialPrompts
from labinstruct.tools.author.writer import Writer

QUESTIONS = {Level.L1: (6, 15), Level.L2: (10, 20)}
REPLY = "the reply"


class Instruction(Record):
    instruction: str


class OfficialInstruction(Record):
    prompt_for_gen: str = Field(min_length=1)


def request_spec(
    writer: Writer, task_input: TaskInput, photo: bytes, frames: Sequence[bytes]
) -> dict[str, Any]:
    """If the user gave no level, the number of actions decides it."""

    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        drafted = validate(Spec, reply | {"split": Level.L1}, REPLY)
        by_count = Level.L1 if len(drafted.action_sequence) in ACTIONS[Level.L1] else Level.L2
        drafted = drafted.model_copy(update=stated_keys(task_input, by_count))
        raise_if_any(drafted.violations())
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


def request_official_spec(
    writer: Writer, official: OfficialPrompts, task_input: TaskInput, frames: Sequence[bytes]
) -> dict[str, Any]:
    """The official prompts ask for the instruction too, and only advise on the number of steps."""
    level = task_input.level or level_by_length(task_input.seconds)

    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        drafted = validate(Spec, reply | stated_keys(task_input, level), REPLY)
        validate(OfficialInstruction, reply, REPLY)
        raise_if_any(drafted.object_violations())
        return drafted.model_dump(mode="json") | {"drafted_by": writer.model}

    return writer.write(official.spec(task_input, level), frames, accept)


def stated_keys(task_input: TaskInput, default: Level = Level.L1) -> dict[str, Any]:
    """The keys of the spec that the input decides, and not the model."""
    given = {
        "split": task_input.level or default,
        "discipline": task_input.discipline,
        "domain": task_input.domain,
    }
    return {key: value for key, value in given.items() if value}


def request_instruction(writer: Writer, spec: Spec) -> str:
    def accept(reply: dict[str, Any]) -> str:
        text = " ".join(validate(Instruction, reply, REPLY).instruction.split())
        raise_if_any(instruction_violations(text, spec))
        return text

    record = spec.model_dump_json(exclude={"drafted_by"}, indent=1)
    return writer.write(prompts.INSTRUCTION.format(spec=record), [], accept)


def request_checklist(writer: Writer, prompt: str) -> dict[str, Any]:
    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        drafted = numbered_checklist(reply, REPLY)
        raise_if_any(checklist_violations(drafted))
        return {"items": drafted.model_dump(mode="json")["items"], "drafted_by": writer.model}

    return writer.write(prompt, [], accept)


def checklist_prompt(instruction: str, level: Level, official: OfficialPrompts | None) -> str:
    """The model sees only the instruction, so it cannot ask for details of the reference clip."""
    least, most = QUESTIONS[level]
    if official:
        return official.checklist(instruction, level, least, most)
    return prompts.CHECKLIST.format(instruction=instruction, least=least, most=most)


def request_proposals(writer: Writer, spec: Spec, photo: bytes, count: int) -> dict[str, Any]:
    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        listed = numbered(reply, "proposals", "name", "p{}")
        drafted = validate(Proposals, {"proposals": listed}, REPLY)
        raise_if_any(drafted.violations(spec, count))
        return drafted.model_dump(mode="json")

    scene = json.dumps(spec.scene.model_dump(mode="json"), ensure_ascii=False)
    prompt = prompts.PROPOSALS.format(scene=scene, title=spec.title, count=count)
    return writer.write(prompt, [photo], accept)
