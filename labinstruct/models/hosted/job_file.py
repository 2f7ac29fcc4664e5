"""The file `<task>/job.json`. While it exists, that task is never submitted again."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from labinstruct.errors import InputError
from labinstruct.files import staged
from labinstruct.schema import Record, read_record

FORMAT = 1


class JobRecord(Record):
    format: int
    id: str | None
    """None from just before the submission until the vendor replies."""
    submitted: str
    origin: dict[str, Any]


@dataclass(frozen=True)
class JobFile:
    path: Path
    origin: dict[str, Any]
    """The job's settings and the base URL that it is sent to."""

    def read(self) -> JobRecord | None:
        if not self.path.exists():
            return None
        record = read_record(JobRecord, self.path, FORMAT)
        old, new = record.origin, self.origin
        unlike = (f"{k} {old.get(k)!r}, not {new[k]!r}" for k in new if old.get(k) != new[k])
        if changed := "; ".join(unlike):
            raise InputError(
                f"{self.path} belongs to a job submitted with {changed}. Use those settings to "
                "collect it, choose another --out, or remove that file to abandon the job."
            )
        return record

    def claim(self) -> JobRecord:
        """Record the intent to submit. If two runs share a folder, only one of them succeeds."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        record = JobRecord(format=FORMAT, id=None, submitted=now, origin=self.origin)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _create(self.path, record)
        except FileExistsError:
            raise InputError(
                f"{self.path} has just appeared, so another run is using this --out. Let it finish."
            ) from None
        return record

    def confirm(self, record: JobRecord, job_id: str) -> None:
        with staged(self.path) as stage:
            stage.unlink(missing_ok=True)
            _create(stage, record.model_copy(update={"id": job_id}))

    def release(self) -> None:
        """Call this only when it is certain that no video will come."""
        self.path.unlink(missing_ok=True)


def _create(path: Path, record: JobRecord) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(record.model_dump_json(indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())  # the record must survive a power cut
