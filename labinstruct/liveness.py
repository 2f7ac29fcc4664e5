"""Whether this process is getting anywhere. A job's watchdog reads it to name one that hangs."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

HANG_TIMEOUT = 600
MAX_HANG_TIMEOUT = 7 * 24 * 3600

_progress = Event()
_waits: list[object] = []


def note_progress(*_: object) -> None:
    """Takes any arguments, so that it can be a hook."""
    _progress.set()


@contextmanager
def waiting() -> Iterator[None]:
    """For what may rightly take hours: a server, a download or another process."""
    _waits.append(None)
    try:
        yield
    finally:
        _waits.pop()
        note_progress()


def is_getting_on() -> bool:
    """Since the last call."""
    progressed = _progress.is_set()
    _progress.clear()
    return progressed or bool(_waits)
