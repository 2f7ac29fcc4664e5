"""Find the clips of an audit that a student may learn from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.audit_folder import (
    BORROWING_CONTROLS,
    ORIGINAL,
    AuditFolder,
)
from labinstruct.eval.samples import verdict_file
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdict_files import VerdictFile


@dataclass(frozen=True)
class AuditClip:
    variant: str
    video: Path
    verdicts: VerdictFile


def audit_clips(folder: Path, tasks: Mapping[str, Task], teacher: Identity) -> list[AuditClip]:
    """Return the judged clips that show only the student's training `tasks`."""
    audit = AuditFolder(folder)
    record, clips = audit.record(), []
    for variant in (ORIGINAL, *record.controls):
        for task in tasks.values():
            if variant in BORROWING_CONTROLS and record.borrowed_from.get(task.id) not in tasks:
                continue
            file = verdict_file(audit.verdicts(variant), task)
            if stored := file.read():
                _require_teacher(stored.identity, teacher, folder)
                clips.append(AuditClip(variant, audit.video(variant, task.id), file))
    if not clips:
        raise InputError(
            f"{folder} has no judged clip of the student's training tasks, and its tasks may be "
            "held-out. Run `labinstruct audit` on the run's data.train, with a new --out."
        )
    return clips


def _require_teacher(judge: Identity, teacher: Identity, folder: Path) -> None:
    if judge != teacher:
        raise InputError(
            f"{folder} is an audit of {judge}, but the run's judge is {teacher}. "
            "Give an audit of the run's judge."
        )
