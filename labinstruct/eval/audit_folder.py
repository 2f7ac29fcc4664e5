"""An audit's folder, as `audit` writes it and as `train` and `distill` read it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from labinstruct import migrations
from labinstruct.errors import InputError
from labinstruct.files import digest, write_json
from labinstruct.reward.judges import Identity
from labinstruct.schema import Record, validate

ORIGINAL, REPEAT = "original", "repeat"
BORROWING_CONTROLS = ("scene_cut", "other_task")
"""These controls show frames of a second task."""


class AuditRecord(Record):
    """The part of audit.json that other commands read."""

    passed: bool
    faults: list[str]
    controls: dict[str, object]
    judge: Identity
    judge_fingerprint: str
    borrowed_from: dict[str, str]
    """For each task, the second task whose frames the borrowing controls show."""

    def is_of(self, judge: Identity) -> bool:
        is_same_path = self.judge_fingerprint == judge_fingerprint(judge)
        name = judge.model if is_same_path else self.judge.model
        return judge.can_reuse(self.judge.model_copy(update={"model": name}))


@dataclass(frozen=True)
class AuditFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "audit.json"

    def video(self, variant: str, task_id: str) -> Path:
        shown = ORIGINAL if variant == REPEAT else variant
        return self.path / shown / "videos" / f"{task_id}.mp4"

    def verdicts(self, variant: str) -> Path:
        return self.path / variant / "verdicts"

    def record(self) -> AuditRecord:
        if not self.record_file.is_file():
            raise InputError(
                f"{self.path} has no audit.json. Name the --out folder of `labinstruct audit`."
            )
        return validate(AuditRecord, migrations.audit(self.record_file), self.record_file)

    def tie_to(self, judge: Identity) -> None:
        """An audit that names no server or weights takes those of its first use."""
        with suppress(InputError, OSError):  # it may be missing, or someone else's
            if (record := self.record()).is_of(judge) and judge.adds_to(record.judge):
                tied = {"judge": judge.after(record.judge).model_dump()}
                for file in self.path.glob("*/verdicts/*.json"):
                    write_json(file, migrations.verdicts(file) | tied)
                write_json(self.record_file, migrations.audit(self.record_file) | tied)


def judge_fingerprint(judge: Identity) -> str:
    """Identify a judge, however the path of its folder was typed."""
    model = judge.model
    if "distilled" in judge.options:
        model = ""  # that option identifies it, wherever its folder has been moved
    elif Path(model).is_dir():
        model = str(Path(model).resolve())
    return digest(model, judge.prompt, repr(sorted(judge.options.items())), str(judge.votes))
