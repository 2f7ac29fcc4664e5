"""The schemas of a draft's JSON files, and the rules that the model's drafts must follow.

A file that the user edited only has to match its schema. It may break the rules, as some official
tasks do. The text of each violation is sent back to the model, so it is part of the prompt.
"""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from labinstruct.data.folder import ChecklistFile
from labinstruct.data.task import Dimension, Importance, Level
from labinstruct.errors import InputError
from labinstruct.schema import Record, Word, fold, validate

ACTIONS = {Level.L1: range(1, 4), Level.L2: range(4, 11)}
INSTRUCTION_WORDS = range(10, 301)
MAX_QUESTIONS = 40
MIN_STEP_SECONDS, MAX_STEP_SECONDS = 2, 16


class Contact(Word):
    HAND_OBJECT = "hand_object"
    HAND_TOOL = "hand_tool"
    TOOL_OBJECT = "tool_object"
    TOOL_LIQUID = "tool_liquid"
    NONE = "none"


class Extensible(Record):
    """A record that keeps any extra keys that the user adds."""

    model_config = ConfigDict(extra="allow")


class SceneObject(Extensible):
    id: str = Field(min_length=1)
    name: str = Field(min_length=1)


class Scene(Extensible):
    objects: list[SceneObject] = Field(min_length=1)
    spatial_relations: list[str] = Field(default_factory=list)

    def unknown_objects(self, ids: list[str]) -> list[str]:
        """One violation for each id that is not an object of this scene."""
        known = {fold(obj.id) for obj in self.objects}
        return [
            f"{id_!r} is not among the objects ({', '.join(obj.id for obj in self.objects)})."
            for id_ in dict.fromkeys(ids)
            if fold(id_) not in known
        ]


class Action(Extensible):
    action: str = Field(min_length=1)
    target_object: str = Field(min_length=1)
    contact: Contact
    state_transition: dict[str, str | None] | None = None


class Spec(Extensible):
    split: Level
    """The official specs call the level `split`."""
    title: str = Field(min_length=1)
    discipline: str = ""
    domain: str = ""
    scene: Scene
    action_sequence: list[Action] = Field(min_length=1)

    @field_validator("domain", mode="before")
    @classmethod
    def _join_as_in_official_specs(cls, domain: Any) -> Any:
        return " | ".join(map(str, domain)) if isinstance(domain, list) else domain

    def violations(self) -> list[str]:
        violations, allowed = self.object_violations(), ACTIONS[self.split]
        if (count := len(self.action_sequence)) not in allowed:
            violations.append(
                f"There are {count} actions, and {self.split} has {allowed[0]} to {allowed[-1]}."
            )
        return violations

    def object_violations(self) -> list[str]:
        ids = [fold(obj.id) for obj in self.scene.objects]
        violations = self.scene.unknown_objects(
            [action.target_object for action in self.action_sequence]
        )
        if len(set(ids)) < len(ids):
            violations.append("Two objects have the same id.")
        return violations


class BareSpec(Extensible):
    """The spec of a task that came with its checklist. No model describes its scene."""

    split: Level

    def violations(self) -> list[str]:
        return []


class Bench(Extensible):
    """A bench that the model invented, and the work to be done on it."""

    title: str = Field(min_length=1, max_length=100)
    picture: str = Field(min_length=1, max_length=1000)
    """What the image model is asked to draw."""
    objects: list[str] = Field(min_length=1, max_length=12)
    """What the picture must show."""
    procedure: str = Field(min_length=1, max_length=2000)


class Proposal(Record):
    name: str = Field(pattern=r"^\w{1,20}$")
    level: Level
    procedure: str = Field(min_length=1)
    objects: list[str] = Field(default_factory=list)


class Proposals(Extensible):
    proposals: list[Proposal]

    @field_validator("proposals")
    @classmethod
    def _names_are_unique(cls, proposals: list[Proposal]) -> list[Proposal]:
        if len({proposal.name.casefold() for proposal in proposals}) < len(proposals):
            raise ValueError("two have the same name. Rename one.")
        return proposals

    def violations(self, spec: Spec, maximum: int) -> list[str]:
        violations = spec.scene.unknown_objects(
            [id_ for each in self.proposals for id_ in each.objects]
        )
        if not all(each.objects for each in self.proposals):
            violations.append("Each procedure must list the ids of its objects.")
        if len({fold(each.procedure) for each in self.proposals}) < len(self.proposals):
            violations.append("A procedure is repeated.")
        if len(self.proposals) > maximum:
            violations.append(
                f"There are {len(self.proposals)} procedures. Give at most {maximum}."
            )
        return violations


def level_by_length(seconds: float) -> Level:
    """The benchmark's clips last 3 to 6 seconds at Level 1, and 8 to 16 at Level 2."""
    return Level.L1 if seconds <= 7 else Level.L2


def numbered(
    document: dict[str, Any], key: str, field: str, form: str, keep: bool = False
) -> list[dict[str, Any]]:
    """Give each object in a list an id. With `keep`, the ids stay if every object has one."""
    entries = document.get(key)
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InputError(f'"{key}" must be a list of objects.')
    if keep and all(entry.get(field) for entry in entries):
        return entries
    return [entry | {field: form.format(number)} for number, entry in enumerate(entries, 1)]


def numbered_checklist(
    document: dict[str, Any], source: str, keep_ids: bool = False
) -> ChecklistFile:
    key = "qa_items" if "qa_items" in document else "items"
    items = numbered(document, key, "qa_id", "q{:02}", keep_ids)
    return validate(ChecklistFile, {"items": items}, source)


def raise_if_any(violations: Sequence[str]) -> None:
    if violations:
        raise InputError("\n".join(violations))


def instruction_violations(instruction: str, spec: Spec) -> list[str]:
    violations = [
        f"It uses the id {obj.id}. Call objects by their names."
        for obj in spec.scene.objects
        if "_" in obj.id and obj.id in instruction
    ]
    if (words := len(instruction.split())) not in INSTRUCTION_WORDS:
        minimum, maximum = INSTRUCTION_WORDS[0], INSTRUCTION_WORDS[-1]
        violations.append(f"It has {words} words. Write {minimum} to {maximum}.")
    if found := re.search(r"(?i)\b(?:reference (?:clip|video)|frame \d+)\b", instruction):
        violations.append(f"It speaks of {found[0]!r}, which whoever follows it cannot see.")
    return violations


def checklist_violations(checklist: ChecklistFile) -> list[str]:
    items = checklist.items
    violations = [
        f"There is no {dimension} question."
        for dimension in Dimension
        if all(item.dimension is not dimension for item in items)
    ]
    kinds = {(item.dimension, item.importance) for item in items}
    if (Dimension.ACTION_FIDELITY, Importance.CRITICAL) not in kinds:
        violations.append("No Action Fidelity question is critical.")
    if len({fold(item.question) for item in items}) < len(items):
        violations.append("A question is repeated.")
    if len(items) > MAX_QUESTIONS:
        violations.append(f"There are {len(items)} questions. Write at most {MAX_QUESTIONS}.")
    return violations + [
        f"{item.qa_id} is not a question." for item in items if not item.question.endswith("?")
    ]
