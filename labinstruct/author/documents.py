"""The documents of a draft, and the rules that a model's must keep.

A person's edit may bend the rules, as official tasks do. It need only have the right form.
"""

import re
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from labinstruct.benchmark.folder import ChecklistFile
from labinstruct.benchmark.task import Dimension, Importance, Level
from labinstruct.schema import Record, Word, fold

ACTIONS = {Level.L1: range(1, 4), Level.L2: range(4, 11)}
INSTRUCTION_WORDS = range(10, 301)
MAX_QUESTIONS = 40


class Contact(Word):
    HAND_OBJECT = "hand_object"
    HAND_TOOL = "hand_tool"
    TOOL_OBJECT = "tool_object"
    TOOL_LIQUID = "tool_liquid"
    NONE = "none"


class Open(Record):
    """Keeps the keys that a person adds."""

    model_config = ConfigDict(extra="allow")


class Thing(Open):
    id: str = Field(min_length=1)
    name: str = Field(min_length=1)


class Scene(Open):
    objects: list[Thing] = Field(min_length=1)
    spatial_relations: list[str] = Field(default_factory=list)

    def lacking(self, ids: list[str]) -> list[str]:
        known = {fold(thing.id) for thing in self.objects}
        return [
            f"{id_!r} is not among the objects ({', '.join(thing.id for thing in self.objects)})."
            for id_ in dict.fromkeys(ids)
            if fold(id_) not in known
        ]


class Action(Open):
    action: str = Field(min_length=1)
    target_object: str = Field(min_length=1)
    contact: Contact
    state_transition: dict[str, str | None] | None = None


class Spec(Open):
    split: Level
    title: str = Field(min_length=1)
    discipline: str = ""
    domain: str = ""
    scene: Scene
    action_sequence: list[Action] = Field(min_length=1)

    @field_validator("domain", mode="before")
    @classmethod
    def _joined_as_the_official_ones(cls, domain: Any) -> Any:
        return " | ".join(map(str, domain)) if isinstance(domain, list) else domain

    def faults(self) -> list[str]:
        ids, allowed = [fold(thing.id) for thing in self.scene.objects], ACTIONS[self.split]
        faults = self.scene.lacking([action.target_object for action in self.action_sequence])
        if len(set(ids)) < len(ids):
            faults.append("Two objects have the same id.")
        if (count := len(self.action_sequence)) not in allowed:
            faults.append(
                f"There are {count} actions, and {self.split} has {allowed[0]} to {allowed[-1]}."
            )
        return faults


class Proposal(Record):
    name: str = Field(pattern=r"^\w{1,20}$")
    level: Level
    procedure: str = Field(min_length=1)
    objects: list[str] = Field(default_factory=list)


class Proposals(Open):
    proposals: list[Proposal]

    @field_validator("proposals")
    @classmethod
    def _names_are_unique(cls, proposals: list[Proposal]) -> list[Proposal]:
        if len({proposal.name.casefold() for proposal in proposals}) < len(proposals):
            raise ValueError("two have the same name. Rename one.")
        return proposals

    def faults(self, spec: Spec, most: int) -> list[str]:
        faults = spec.scene.lacking([id_ for each in self.proposals for id_ in each.objects])
        if not all(each.objects for each in self.proposals):
            faults.append("Each procedure must list the ids of its objects.")
        if len({fold(each.procedure) for each in self.proposals}) < len(self.proposals):
            faults.append("A procedure is repeated.")
        if len(self.proposals) > most:
            faults.append(f"There are {len(self.proposals)} procedures. Give at most {most}.")
        return faults


def instruction_faults(instruction: str, spec: Spec) -> list[str]:
    faults = [
        f"It uses the id {thing.id}. Call objects by their names."
        for thing in spec.scene.objects
        if "_" in thing.id and thing.id in instruction
    ]
    if (words := len(instruction.split())) not in INSTRUCTION_WORDS:
        least, most = INSTRUCTION_WORDS[0], INSTRUCTION_WORDS[-1]
        faults.append(f"It has {words} words. Write {least} to {most}.")
    if found := re.search(r"(?i)\b(?:reference (?:clip|video)|frame \d+)\b", instruction):
        faults.append(f"It speaks of {found[0]!r}, which whoever follows it cannot see.")
    return faults


def checklist_faults(checklist: ChecklistFile) -> list[str]:
    items = checklist.items
    faults = [
        f"There is no {dimension} question."
        for dimension in Dimension
        if all(item.dimension is not dimension for item in items)
    ]
    kinds = {(item.dimension, item.importance) for item in items}
    if (Dimension.ACTION_FIDELITY, Importance.CRITICAL) not in kinds:
        faults.append("No Action Fidelity question is critical.")
    if len({fold(item.question) for item in items}) < len(items):
        faults.append("A question is repeated.")
    if len(items) > MAX_QUESTIONS:
        faults.append(f"There are {len(items)} questions. Write at most {MAX_QUESTIONS}.")
    return faults + [
        f"{item.qa_id} is not a question." for item in items if not item.question.endswith("?")
    ]
