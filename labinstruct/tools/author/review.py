"""Record what a person decides about drafted tasks: edits, approvals and rejections."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from labinstruct.data.folder import ChecklistFile, short_list
from labinstruct.data.groups import source_name
from labinstruct.data.task import Dimension, Importance
from labinstruct.errors import InputError
from labinstruct.files import digest, read_json, write_json, write_text
from labinstruct.local_server import Change, ChangeGuard
from labinstruct.progress import printable
from labinstruct.schema import fold, validate
from labinstruct.tools.author.draft import CHECKLIST, INSTRUCTION, Draft
from labinstruct.tools.author.inputs import MAX_TEXT_LENGTH
from labinstruct.tools.author.provenance import Provenance, locked
from labinstruct.tools.author.publishing import publish, refuse_edited_copies, split_of, withdraw
from labinstruct.tools.author.splitting import read_splits
from labinstruct.tools.author.writer import DraftFailed

logger = logging.getLogger(__name__)

State = Literal["open", "approved", "rejected"]


class EditedTask(Change):
    """A task as the review page shows it, with the person's decision, if there is one."""

    version: str
    instruction: str = Field(min_length=1, max_length=MAX_TEXT_LENGTH)
    items: list[dict[str, Any]]
    decision: Literal["approved", "rejected"] | None = None


class ReviewSession:
    """The finished tasks: first the open ones, and among those first the flagged ones."""

    def __init__(self, out: Path) -> None:
        self._guard = ChangeGuard()
        ranked = []
        for draft in finished_drafts(out):
            try:
                ranked.append(((_state(draft) != "open", not draft.review_notes()), draft))
            except DraftFailed as error:
                logger.warning(printable(f"{draft.input.id} cannot be reviewed: {error}"))
        if not ranked:
            raise InputError(f"{out} has no finished task to review. Draft some first.")
        self.drafts = {each.input.id: each for _, each in sorted(ranked, key=lambda pair: pair[0])}
        self.states = {id_: _state(draft) for id_, draft in self.drafts.items()}

    def overview(self) -> dict[str, Any]:
        tasks = {"ids": [*self.states], "states": [*self.states.values()]}
        return tasks | {"dimensions": [*Dimension], "importances": [*Importance]}

    def save(self, task_id: str, edited: EditedTask) -> dict[str, Any]:
        if not (draft := self.drafts.get(task_id)):
            raise DraftFailed("That task is no longer in the data folders.")
        checklist = validate(ChecklistFile, {"items": edited.items}, "The checklist")

        def has_instruction() -> bool:
            return edited.instruction.split() == draft.instruction().split()

        def has_questions() -> bool:
            return checklist.items == draft.checklist().items

        def is_saved() -> bool:
            is_decided = edited.decision in (None, _state(draft))
            return is_decided and has_instruction() and has_questions()

        with self._guard.saving(task_id, edited, lambda: _version(draft), is_saved):
            refuse_edited_copies(draft)
            # Only a file that differs is written, because an edited file is never drafted again.
            if not has_instruction():
                write_text(draft.folder / INSTRUCTION, f"{edited.instruction}\n")
            if not has_questions():
                write_json(draft.folder / CHECKLIST, _with_items(draft, edited.items))
            _decide(draft, edited.decision)
            return self.task(task_id)

    def task(self, task_id: str) -> dict[str, Any]:
        draft = self.drafts[task_id]
        version = _version(draft)  # first, so that it never vouches for a later edit
        self.states[task_id], task = _state(draft), draft.task()
        flags = {
            answer.item.qa_id: f"Your clip gets {answer.verdict}. {answer.rationale}".strip()
            for answer in draft.failed_by_reference()
        }
        return {
            "id": task.id,
            "level": task.level,
            "synthetic": draft.input.synthetic,
            "has_clip": draft.input.has_clip,
            "state": self.states[task_id],
            "version": version,
            "instruction": task.instruction,
            "items": _items(draft),
            "flags": flags,
            "notes": draft.violations(),
        }


def approve(out: Path, task_ids: Sequence[str]) -> None:
    """Record that the user has checked the current drafts of these tasks."""
    drafts = {draft.input.id.casefold(): draft for draft in finished_drafts(out)}
    keys = {Path(id_).name.casefold(): id_ for id_ in task_ids}  # accept folder paths as well
    if unknown := [id_ for key, id_ in keys.items() if key not in drafts]:
        raise InputError(
            f"{out} has no finished task {short_list(unknown)}. "
            f"Pass the names of folders in {out / 'drafts'}."
        )
    with locked(out):
        for key in keys:
            try:
                _decide(drafts[key], "approved")
            except DraftFailed as error:
                raise InputError(str(error)) from None


def finished_drafts(out: Path) -> list[Draft]:
    """Those in the data folders, and those that would be there if they had not been rejected."""
    drafts = list(map(Draft, Provenance.all_in(out)))
    dropped = {draft.input.id for draft in drafts if draft.why_dropped()}
    return [
        draft
        for draft in drafts
        if (draft.is_rejected or split_of(draft))
        and not {draft.input.id, draft.input.parent} & dropped
    ]


def _state(draft: Draft) -> State:
    if draft.is_rejected:
        return "rejected"
    return "approved" if draft.is_approved else "open"


def _version(draft: Draft) -> str:
    return digest(draft.fingerprint(), _state(draft))


def _items(draft: Draft) -> list[dict[str, Any]]:
    """The questions, with any keys that the user has added to them."""
    known = [item.model_dump(mode="json") for item in draft.checklist().items]
    stored = {fold(key): value for key, value in read_json(draft.folder / CHECKLIST).items()}
    return [
        item | {key: value for key, value in whole.items() if fold(key) not in (*item, "id")}
        for item, whole in zip(known, stored.get("items") or stored["qa_items"], strict=True)
    ]


def _with_items(draft: Draft, items: list[dict[str, Any]]) -> dict[str, Any]:
    stored = read_json(draft.folder / CHECKLIST)
    others = {key: value for key, value in stored.items() if fold(key) not in ("items", "qa_items")}
    return {"items": items} | others


def _decide(draft: Draft, decision: State | None) -> None:
    """Record a decision, and update the task's copy in the data folders."""
    provenance = draft.provenance
    if decision:
        provenance.record.approved = draft.fingerprint() if decision == "approved" else ""
        provenance.record.rejected = decision == "rejected"
    if draft.is_rejected:
        provenance.save()  # first, or a kill in between would hide the task from the review
        withdraw(draft)
    else:
        splits = read_splits(provenance.out)
        publish(draft, split_of(draft) or splits.get(source_name(draft.input.source), "train"))
        provenance.save()
