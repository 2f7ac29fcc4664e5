"""Record which files of a task the pipeline wrote, and from which inputs.

A file with any other content was edited by the user, and is never overwritten.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from pydantic import BaseModel

from labinstruct import migrations
from labinstruct.files import digest, json_bytes, sole_use, write_bytes
from labinstruct.schema import validate
from labinstruct.tools.author.inputs import TaskInput

FOLDER = ".author"


class ProvenanceRecord(BaseModel):
    """The content of `.author/<task>.json`. The field names are its keys."""

    format: int = migrations.DRAFT_FORMAT
    brief: TaskInput
    """What the user gave for the task."""
    files: dict[str, dict[str, str]] = {}
    """Path -> digest of the content -> fingerprint of its inputs. The newest content is last."""
    source_digest: str = ""
    first_content: str = ""
    """The digest of all bytes of the user's file, when it was first seen."""
    listed: bool = True
    """Whether the inputs of the latest run had the task."""
    approved: str = ""
    """The fingerprint that the task had when the user approved it."""
    rejected: bool = False
    refused_pictures: int = 0
    """The number of drawn first frames that were refused. The next one gets a new seed."""
    unused_columns: str = ""
    """A pattern for the columns of a table of cuts that the task was drafted without."""


class Provenance:
    def __init__(self, out: Path, record: ProvenanceRecord) -> None:
        self.out, self.record = out, record

    @classmethod
    def of(cls, out: Path, task_input: TaskInput) -> "Provenance":
        file = _file(out, task_input.id)
        if not file.exists():
            return cls(out, ProvenanceRecord(brief=task_input))
        record = _read(file)
        record.brief, record.listed = task_input, True
        return cls(out, record)

    @classmethod
    def all_in(cls, out: Path, prefix: str = "") -> list["Provenance"]:
        files = sorted((out / FOLDER).glob(f"{prefix or '[!.]'}*.json"))
        return [cls(out, _read(file)) for file in files]

    def make(self, path: Path, inputs: str, produce: Callable[[], bytes]) -> None:
        """Write the file if it is missing, or if it is unedited and its inputs have changed."""
        current = _content_digest(path)
        if self._is_current(path, current, inputs):
            return
        data = produce()
        if _content_digest(path) != current:  # the user edited it while the model was answering
            return
        # Record both versions first. If the process is killed, neither then looks like an edit.
        kept = {}
        if current and current != digest(data):
            kept[current] = self._versions(path)[current]
        self.record.files[self._key(path)] = kept | {digest(data): inputs}
        self.save()
        write_bytes(path, data)

    def is_current(self, path: Path, inputs: str) -> bool:
        """Whether `make` would leave the file as it is."""
        return self._is_current(path, _content_digest(path), inputs)

    def is_edited(self, path: Path) -> bool:
        return path.exists() and _content_digest(path) not in self._versions(path)

    def is_outdated(self, path: Path, inputs: str) -> bool:
        """Whether the inputs have changed since the pipeline last wrote the file."""
        earlier = list(self._versions(path).values())
        return bool(earlier) and earlier[-1] != inputs

    def save(self) -> None:
        file = _file(self.out, self.record.brief.id)
        data = json_bytes(self.record.model_dump(mode="json"))
        if _content_digest(file) != digest(data):
            write_bytes(file, data)

    def _is_current(self, path: Path, content: str, inputs: str) -> bool:
        return bool(content) and self._versions(path).get(content, inputs) == inputs

    def _versions(self, path: Path) -> dict[str, str]:
        return self.record.files.get(self._key(path), {})

    def _key(self, path: Path) -> str:
        return path.relative_to(self.out).as_posix()


def locked(out: Path) -> AbstractContextManager[None]:
    return sole_use(
        out / FOLDER / ".lock", f"Another process is writing in {out}. Wait until it finishes."
    )


def _read(file: Path) -> ProvenanceRecord:
    return validate(ProvenanceRecord, migrations.draft_record(file), file)


def _file(out: Path, task_id: str) -> Path:
    return out / FOLDER / f"{task_id}.json"


def _content_digest(path: Path) -> str:
    return digest(path.read_bytes()) if path.exists() else ""
