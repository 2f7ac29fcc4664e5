"""Cache answers by judge, checklist and frames, so that no answer is paid for twice.

Judges of one name, such as on two servers, keep their answers on separate shelves. A note for each
judge lists the shelves that it may read: its own, and those of a server from which it has moved.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest, read_json, write_json
from labinstruct.llm.meter import Meter
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdict_files import fingerprint, results_of
from labinstruct.reward.verdicts import Answer, JudgeError, Reply
from labinstruct.schema import Record, read_record, validate
from labinstruct.video.sampling import Frames

FORMAT = 1
UNNAMED = ""
"""The shelf of answers that do not say which judge of their name gave them. The first gets it."""


class Key(NamedTuple):
    judge: Identity
    question: str


class Note(Record):
    format: int = FORMAT
    judge: Identity
    shelves: list[str]


def cache_keys(judge: Identity, task: Task, frames: Frames, votes: int) -> list[Key]:
    """Return one cache key for each vote."""
    parts = (*_name_of(judge), fingerprint(task, frames))
    return [Key(judge, digest(*parts, str(vote))) for vote in range(votes)]


class VerdictCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / f"v{FORMAT}"
        self._notes: dict[Path, Note] = {}
        self._written: set[Path] = set()
        self._key_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._guard = threading.RLock()

    def introduce(self, judge: Identity) -> None:
        """Write down which shelves are this judge's, so that no later judge takes them."""
        with self._guard:
            if _shelf_of(judge) and (file := self._note_file(judge)) not in self._written:
                self._written.add(file)
                if (note := self._note_on(judge)).shelves != _shelves_in(file):
                    with suppress(OSError):  # saving the first answer reports that
                        write_json(file, note.model_dump())

    def read(self, key: Key, task: Task) -> list[Answer] | None:
        for shelf in self._note_on(key.judge).shelves:
            with suppress(InputError, JudgeError):  # a missing or damaged entry is a cache miss
                path = self._path(shelf, key)
                return validate(Reply, read_json(path), path).answers(task.checklist)
        return None

    def read_or_ask(
        self, key: Key, task: Task, ask: Callable[[], list[Answer]], meter: Meter
    ) -> list[Answer]:
        """If a new answer cannot be cached, it is still returned, and `meter` is stopped."""
        with self._guard:
            lock = self._key_locks.setdefault(key.question, threading.Lock())
        with lock:  # identical videos that are judged at the same time share one request
            if (answers := self.read(key, task)) is None:
                answers = ask()
                with meter.saving(path := self._path(_shelf_of(key.judge), key)):
                    write_json(path, {"format": FORMAT, "qa_results": results_of(answers)})
            return answers

    def _note_on(self, judge: Identity) -> Note:
        with self._guard:
            if (file := self._note_file(judge)) not in self._notes:
                judge = judge.model_copy(update={"votes": 1})
                self._notes[file] = Note(judge=judge, shelves=self._find_shelves(judge, file))
            return self._notes[file]

    def _find_shelves(self, judge: Identity, own_note: Path) -> list[str]:
        others = [file for file in self._folder.glob(f"{own_note.stem}.*") if file != own_note]
        own = _shelves_in(own_note) or [_shelf_of(judge), *[UNNAMED] * (not others)]
        notes = filter(None, map(_read_note, others))
        earlier = [note.shelves for note in notes if judge.can_reuse(note.judge)]
        longest = max(earlier, key=len, default=[])
        # If several judges have had this name, it is unknown which of them has moved.
        is_one_judge = all(set(shelves) <= set(longest) for shelves in earlier)
        return list(dict.fromkeys([*own, *longest * is_one_judge]))

    def _note_file(self, judge: Identity) -> Path:
        return self._folder / f"judge-{digest(*_name_of(judge))}.{_shelf_of(judge) or 'unnamed'}"

    def _path(self, shelf: str, key: Key) -> Path:
        name = digest(shelf, key.question) if shelf else key.question
        return self._folder / name[:2] / name


def _name_of(judge: Identity) -> list[str]:
    options = [
        f"{name}={value if isinstance(value, str) else float(value)}"
        for name, value in sorted(judge.options.items())
    ]
    return [judge.model, judge.prompt, *options]


def _shelf_of(judge: Identity) -> str:
    content = [judge.weights, judge.dtype, judge.code, *judge.servers[-1:]]
    return digest(*content) if any(content) else UNNAMED


def _read_note(file: Path) -> Note | None:
    with suppress(InputError):
        return read_record(Note, file, FORMAT)
    return None


def _shelves_in(file: Path) -> list[str]:
    return note.shelves if (note := _read_note(file)) else []
