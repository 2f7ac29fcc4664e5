"""Read one task's folder under drafts/, including any edits that the user has made."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from labinstruct.data.folder import ChecklistFile
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest, read_json, read_text, write_text
from labinstruct.reward.scoring import missed
from labinstruct.reward.verdict_files import Stored
from labinstruct.reward.verdicts import Answer
from labinstruct.schema import validate
from labinstruct.tools.author.documents import (
    BareSpec,
    Bench,
    Proposals,
    Spec,
    checklist_violations,
)
from labinstruct.tools.author.inputs import TaskInput
from labinstruct.tools.author.provenance import Provenance
from labinstruct.tools.author.writer import DraftFailed

CLIP, FIRST_FRAME, SPEC = "clip.mp4", "first_frame.jpg", "spec.json"
INSTRUCTION, CHECKLIST = "instruction.txt", "checklist.json"
REFERENCE, PROPOSALS = "reference.json", "proposals.json"
BENCH, DROPPED = "bench.json", "dropped.txt"

M = TypeVar("M", bound=BaseModel)


@contextmanager
def failing_this_task_only() -> Iterator[None]:
    """Turn an InputError, which would stop every task, into a failure of this task only."""
    try:
        yield
    except InputError as error:
        raise DraftFailed(str(error)) from None


@dataclass(frozen=True)
class Draft:
    provenance: Provenance

    @property
    def input(self) -> TaskInput:
        return self.provenance.record.brief

    @property
    def folder(self) -> Path:
        return self.provenance.out / "drafts" / self.input.id

    def bench(self) -> Bench:
        return self._read(Bench, BENCH)

    def spec(self) -> Spec | BareSpec:
        return self._read(BareSpec, SPEC) if self.input.checklist else self.drafted_spec()

    def drafted_spec(self) -> Spec:
        return self._read(Spec, SPEC)

    def checklist(self) -> ChecklistFile:
        return self._read(ChecklistFile, CHECKLIST)

    def instruction(self) -> str:
        with failing_this_task_only():
            text = " ".join(read_text(self.folder / INSTRUCTION).split())
        if not text:
            raise DraftFailed(f"{self.folder / INSTRUCTION} is empty. Fill it in, or delete it.")
        return text

    def task(self) -> Task:
        return Task(
            id=self.input.id,
            level=self.spec().split,
            instruction=self.instruction(),
            checklist=self.checklist().checklist,
            first_frame=self.folder / FIRST_FRAME,
        )

    def proposed(self) -> list[TaskInput]:
        """The inputs of the further tasks that the model proposed for this first frame."""
        if not (self.folder / PROPOSALS).exists():
            return []
        proposals = self._read(Proposals, PROPOSALS).proposals
        return [self.input.proposed(p.name, p.level, p.procedure) for p in proposals]

    def failed_by_reference(self) -> list[Answer]:
        """The judge's answers to the questions that the user's own clip does not pass."""
        if not (self.folder / REFERENCE).exists():
            return []
        # A question that was edited since has no answer, and the others keep theirs.
        results = {(r.qa_id, r.question): r for r in self._read(Stored, REFERENCE).qa_results}
        answers = [
            Answer(item, result.verdict, result.confidence, result.rationale or "")
            for item in self.checklist().checklist
            if (result := results.get((item.qa_id, item.question)))
        ]
        return missed(answers)

    def review_notes(self) -> list[str]:
        """What the user should look at before approving the task."""
        questions = (
            f"The reference clip gets {answer.verdict} on {answer.item.qa_id}: "
            f"{answer.item.question} {answer.rationale}".strip()
            for answer in self.failed_by_reference()
        )
        return [*questions, *self.violations()]

    def violations(self) -> list[str]:
        return [*self.spec().violations(), *checklist_violations(self.checklist())]

    def fingerprint(self) -> str:
        texts = (self.spec().model_dump_json(), self.checklist().model_dump_json())
        return digest((self.folder / FIRST_FRAME).read_bytes(), self.instruction(), *texts)

    @property
    def is_approved(self) -> bool:
        """An approval is valid only until the task changes."""
        approved = self.provenance.record.approved
        is_whole = all((self.folder / name).exists() for name in (INSTRUCTION, CHECKLIST))
        return bool(approved) and is_whole and approved == self.fingerprint()

    @property
    def is_rejected(self) -> bool:
        return self.provenance.record.rejected

    def why_dropped(self) -> str:
        """The reason why the task was dropped as a leak or a duplicate, if it was."""
        if not (self.folder / DROPPED).exists():
            return ""
        return read_text(self.folder / DROPPED).strip() or f"{DROPPED} says so."

    def drop(self, reason: str) -> None:
        write_text(self.folder / DROPPED, f"{reason}\n")

    def _read(self, model: type[M], name: str) -> M:
        with failing_this_task_only():
            return validate(model, read_json(self.folder / name), self.folder / name)
