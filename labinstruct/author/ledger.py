"""Which files of a task we made, and from what. Any other content is a person's, and is kept."""

from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from labinstruct.author.briefs import Brief
from labinstruct.files import digest, write_bytes, write_json
from labinstruct.schema import read_record

FORMAT = 1
FOLDER = ".author"


class Entries(BaseModel):
    format: int = FORMAT
    brief: Brief
    files: dict[str, dict[str, str]] = {}
    """By path: the inputs' fingerprint for each content that we gave it, the latest last."""
    source_digest: str = ""
    approved: str = ""
    """The fingerprint of the task as a person approved it."""


class Ledger:
    def __init__(self, out: Path, entries: Entries) -> None:
        self.out, self.entries = out, entries

    @classmethod
    def of(cls, out: Path, brief: Brief) -> "Ledger":
        file = _file(out, brief.id)
        entries = read_record(Entries, file, FORMAT) if file.exists() else Entries(brief=brief)
        entries.brief = brief
        return cls(out, entries)

    @classmethod
    def all_in(cls, out: Path) -> list["Ledger"]:
        files = sorted((out / FOLDER).glob("[!.]*.json"))
        return [cls(out, read_record(Entries, file, FORMAT)) for file in files]

    def make(self, path: Path, inputs: str, produce: Callable[[], bytes]) -> None:
        """Write the file if it is missing, or is ours and was made from other inputs."""
        found = _content(path)
        if found and self._made(path).get(found, inputs) == inputs:
            return
        data = produce()
        if _content(path) != found:  # it was edited while the model wrote
            return
        # Both versions are noted first, so that neither looks like an edit after a kill.
        kept = {found: self._made(path)[found]} if found and found != digest(data) else {}
        self.entries.files[self._key(path)] = kept | {digest(data): inputs}
        self.save()
        write_bytes(path, data)

    def is_edited(self, path: Path) -> bool:
        return path.exists() and _content(path) not in self._made(path)

    def is_outdated(self, path: Path, inputs: str) -> bool:
        """Whether its inputs have changed since we last made it."""
        return [inputs, *self._made(path).values()][-1] != inputs

    def save(self) -> None:
        write_json(_file(self.out, self.entries.brief.id), self.entries.model_dump(mode="json"))

    def _made(self, path: Path) -> dict[str, str]:
        return self.entries.files.get(self._key(path), {})

    def _key(self, path: Path) -> str:
        return path.relative_to(self.out).as_posix()


def _file(out: Path, task_id: str) -> Path:
    return out / FOLDER / f"{task_id}.json"


def _content(path: Path) -> str:
    return digest(path.read_bytes()) if path.exists() else ""
