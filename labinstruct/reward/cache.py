"""Cache answers by judge, checklist and frames, so that no answer is paid for twice."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest, read_json, write_json
from labinstruct.llm.meter import Meter
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdict_files import fingerprint, results_of
from labinstruct.reward.verdicts import Answer, JudgeError, Reply
from labinstruct.schema import validate
from labinstruct.video.sampling import Frames

FORMAT = 1


def cache_keys(judge: Identity, task: Task, frames: Frames, votes: int) -> list[str]:
    """Return one cache key for each vote."""
    options = [
        f"{name}={value if isinstance(value, str) else float(value)}"
        for name, value in sorted(judge.options.items())
    ]
    parts = (judge.model, judge.prompt, *options, fingerprint(task, frames))
    return [digest(*parts, str(vote)) for vote in range(votes)]


class VerdictCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._key_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._guard = threading.Lock()

    def read(self, key: str, task: Task) -> list[Answer] | None:
        with suppress(InputError, JudgeError):  # a missing or damaged entry is a cache miss
            path = self._path(key)
            return validate(Reply, read_json(path), path).answers(task.checklist)
        return None

    def read_or_ask(
        self, key: str, task: Task, ask: Callable[[], list[Answer]], meter: Meter
    ) -> list[Answer]:
        """If a new answer cannot be cached, it is still returned, and `meter` is stopped."""
        with self._guard:
            lock = self._key_locks.setdefault(key, threading.Lock())
        with lock:  # identical videos that are judged at the same time share one request
            if (answers := self.read(key, task)) is None:
                answers = ask()
                with meter.saving(path := self._path(key)):
                    write_json(path, {"format": FORMAT, "qa_results": results_of(answers)})
            return answers

    def _path(self, key: str) -> Path:
        return self._folder / f"v{FORMAT}" / key[:2] / key
