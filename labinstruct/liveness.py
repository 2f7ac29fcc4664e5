"""Track whether this process makes progress, so that the watchdog can name one that hangs."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

HANG_TIMEOUT = 600
MAX_HANG_TIMEOUT = 7 * 24 * 3600

_progress = Event()
_waits: list[object] = []
_duties: list[object] = []


def note_progress(*_: object) -> None:
    """Record progress. This accepts any arguments, so that it can be used as a hook."""
    _progress.set()


@contextmanager
def waiting() -> Iterator[None]:
    """Count a wait as progress. A server, a download or another process may take hours."""
    _waits.append(None)
    try:
        yield
    finally:
        _waits.pop()
        note_progress()


@contextmanager
def working() -> Iterator[None]:
    """Mark work that another process waits for. If it hangs, no other thread's wait hides that."""
    note_progress()
    _duties.append(None)
    try:
        yield
    finally:
        _duties.pop()
        note_progress()


def made_progress() -> bool:
    """Say whether this process has made progress since the last call, or is only waiting."""
    progressed = _progress.is_set()
    _progress.clear()
    return progressed or (bool(_waits) and not _duties)
