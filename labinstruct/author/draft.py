"""One task's folder under drafts/, read as it stands."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from labinstruct.author.briefs import Brief
from labinstruct.author.documents import Proposals, Spec, checklist_faults
from labinstruct.author.ledger import Ledger
from labinstruct.author.writer import DraftFailed
from labinstruct.benchmark.folder import ChecklistFile
from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest, read_json, read_text
from labinstruct.reward.scoring import missed
from labinstruct.reward.verdict_files import Stored
from labinstruct.reward.verdicts import Answer, Failure
from labinstruct.schema import validate

CLIP, FIRST_FRAME, SPEC = "clip.mp4", "first_frame.jpg", "spec.json"
INSTRUCTION, CHECKLIST = "instruction.txt", "checklist.json"
REFERENCE, PROPOSALS = "reference.json", "proposals.json"

M = TypeVar("M", bound=BaseModel)


@contextmanager
def own_fault() -> Iterator[None]:
    """A broken file fails its own task, where other bad input would stop them all."""
    try:
        yield
    except InputError as error:
        raise DraftFailed(str(error)) from None


@dataclass(frozen=True)
class Draft:
    ledger: Ledger

    @property
    def brief(self) -> Brief:
        return self.ledger.entries.brief

    @property
    def folder(self) -> Path:
        return self.ledger.out / "drafts" / self.brief.id

    def spec(self) -> Spec:
        return self._read(Spec, SPEC)

    def checklist(self) -> ChecklistFile:
        return self._read(ChecklistFile, CHECKLIST)

    def instruction(self) -> str:
        with own_fault():
            text = " ".join(read_text(self.folder / INSTRUCTION).split())
        if not text:
            raise DraftFailed(f"{self.folder / INSTRUCTION} is empty. Fill or delete it.")
        return text

    def task(self) -> Task:
        return Task(
            id=self.brief.id,
            level=self.spec().split,
            instruction=self.instruction(),
            checklist=self.checklist().checklist,
            first_frame=self.folder / FIRST_FRAME,
        )

    def proposed(self) -> list[Brief]:
        if not (self.folder / PROPOSALS).exists():
            return []
        inherited = {"parent": self.brief.id, "instruction": ""}
        return [
            self.brief.model_copy(
                update=inherited
                | {"id": f"{self.brief.id}+{p.name}", "level": p.level, "note": p.procedure}
            )
            for p in self._read(Proposals, PROPOSALS).proposals
        ]

    def failed_by_reference(self) -> list[Answer]:
        if not (self.folder / REFERENCE).exists():
            return []
        answers = self._read(Stored, REFERENCE).answers_to(self.task())
        return [] if isinstance(answers, Failure) else missed(answers)

    def doubts(self) -> list[str]:
        """What a person should look at before approving."""
        questions = (
            f"The reference clip gets {answer.verdict} on {answer.item.qa_id}: "
            f"{answer.item.question} {answer.rationale}".strip()
            for answer in self.failed_by_reference()
        )
        return [*questions, *self.spec().faults(), *checklist_faults(self.checklist())]

    def fingerprint(self) -> str:
        texts = (self.spec().model_dump_json(), self.checklist().model_dump_json())
        return digest((self.folder / FIRST_FRAME).read_bytes(), self.instruction(), *texts)

    @property
    def is_approved(self) -> bool:
        """An approval lapses when the task changes."""
        approved = self.ledger.entries.approved
        return bool(approved) and approved == self.fingerprint()

    def _read(self, model: type[M], name: str) -> M:
        with own_fault():
            return validate(model, read_json(self.folder / name), self.folder / name)
