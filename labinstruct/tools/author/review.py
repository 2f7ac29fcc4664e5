"""Record what a person decides about drafted tasks: edits, approvals and rejections."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from labinstruct.data.folder import ChecklistFile, short_list
from labinstruct.data.groups import source_name
from labinstruct.data.task import Dimension, Importance, Item
from labinstruct.errors import InputError
from labinstruct.files import read_json, write_json, write_text
from labinstruct.progress import printable
from labinstruct.schema import Record, fold, validate
from labinstruct.tools.author.draft import CHECKLIST, INSTRUCTION, Draft
from labinstruct.tools.author.inputs import MAX_TEXT_LENGTH
from labinstruct.tools.author.provenance import Provenance, locked
from labinstruct.tools.author.publishing import publish, refuse_edited_copies, split_of, withdraw
from labinstruct.tools.author.splitting import read_splits
from labinstruct.tools.author.writer import DraftFailed

logger = logging.getLogger(__name__)

State = Literal["open", "approved", "rejected"]


class Change(Record):
    """A task as the review page shows it, with the person's decision, if there is one."""

    version: str
    """The task's fingerprint when the page last got it."""
    instruction: str = Field(min_length=1, max_length=MAX_TEXT_LENGTH)
    items: tuple[Item, ...]
    decision: Literal["approved", "rejected"] | None = None


class ReviewSession:
    """The finished tasks: first the open ones, and among those first the flagged ones."""

    def __init__(self, out: Path) -> None:
        self._lock = threading.Lock()
        ranked = []
        for draft in finished_drafts(out):
            try:
                ranked.append(((_state(draft) != "open", not draft.review_notes()), draft))
            except DraftFailed as error:
                logger.warning(printable(f"{draft.input.id} cannot be reviewed: {error}"))
        if not ranked:
            raise InputError(f"{out} has no finished task to review. Draft some first.")
        self.drafts = [draft for _, draft in sorted(ranked, key=lambda each: each[0])]
        self.states = [_state(draft) for draft in self.drafts]

    def overview(self) -> dict[str, Any]:
        return {"states": self.states, "dimensions": [*Dimension], "importances": [*Importance]}

    def task(self, position: int) -> dict[str, Any]:
        with self._lock:
            return self._shown(position)

    def save(self, position: int, change: Change) -> dict[str, Any]:
        with self._lock:
            draft = self.drafts[position]
            if change.version != draft.fingerprint():
                raise DraftFailed("This task was changed in another place. Reload the page.")
            refuse_edited_copies(draft)
            _edit(draft, change)
            _decide(draft, change.decision)
            return self._shown(position)

    def _shown(self, position: int) -> dict[str, Any]:
        draft = self.drafts[position]
        self.states[position], task = _state(draft), draft.task()
        flags = {
            answer.item.qa_id: f"Your clip gets {answer.verdict}. {answer.rationale}".strip()
            for answer in draft.failed_by_reference()
        }
        return {
            "id": task.id,
            "level": task.level,
            "synthetic": draft.input.synthetic,
            "has_clip": draft.input.has_clip,
            "state": self.states[position],
            "version": draft.fingerprint(),
            "instruction": task.instruction,
            "items": [item.model_dump() for item in task.checklist],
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


def _edit(draft: Draft, change: Change) -> None:
    """Only a file that differs is written, because an edited file is never drafted again."""
    before = draft.checklist()
    # A reworded question loses its translation.
    chinese = {item.question: item.question_zh for item in before.items if item.question_zh}
    items = [
        item.model_dump(mode="json") | {"question_zh": chinese.get(item.question)}
        for item in change.items
    ]
    after = validate(ChecklistFile, {"items": items}, "The checklist")
    if change.instruction.split() != draft.instruction().split():
        write_text(draft.folder / INSTRUCTION, f"{change.instruction}\n")
    if after.checklist != before.checklist:
        stored = read_json(draft.folder / CHECKLIST)
        others = {k: v for k, v in stored.items() if fold(k) not in ("items", "qa_items")}
        write_json(draft.folder / CHECKLIST, {"items": items} | others)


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
