"""`<task>/job.json`: while it exists, that task is never submitted again."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from labinstruct.errors import InputError
from labinstruct.files import check_format, read_json, staged
from labinstruct.models.base import differences
from labinstruct.schema import Record, validate

FORMAT = 1


class Stored(Record):
    format: int
    id: str | None
    """None from just before the submission until the vendor's answer."""
    submitted: str
    origin: dict[str, Any]


@dataclass(frozen=True)
class JobFile:
    path: Path
    origin: dict[str, Any]
    """What is asked for, and of which server."""

    def read(self) -> Stored | None:
        if not self.path.exists():
            return None
        stored = validate(Stored, read_json(self.path), self.path)
        check_format(self.path, stored.format, FORMAT)
        if changed := differences(stored.origin, self.origin):
            raise InputError(
                f"{self.path} is of a job submitted with {changed}. Use those settings to collect "
                "it, choose another --out, or remove that file to give it up."
            )
        return stored

    def claim(self) -> Stored:
        """Record the intent to submit. Of two runs in one folder, only one can."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        intent = Stored(format=FORMAT, id=None, submitted=now, origin=self.origin)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _create(self.path, intent)
        except FileExistsError:
            raise InputError(
                f"{self.path} has just appeared, so another run is using this --out. Let it finish."
            ) from None
        return intent

    def confirm(self, intent: Stored, job_id: str) -> None:
        with staged(self.path) as stage:
            stage.unlink(missing_ok=True)
            _create(stage, intent.model_copy(update={"id": job_id}))

    def release(self) -> None:
        """Only once it is certain that no video will come."""
        self.path.unlink(missing_ok=True)


def _create(path: Path, stored: Stored) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(stored.model_dump_json(indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())  # a power cut must not lose it either
