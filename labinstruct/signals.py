"""Handle a scheduler's SIGTERM like Ctrl-C, but never exit in the middle of saving."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """The process received SIGTERM."""


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        # A scheduler and a launcher each send one, and the second must not interrupt the cleanup.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Terminated

    with _handling_sigterm(interrupt):
        yield


@contextmanager
def sigterm_deferred() -> Iterator[None]:
    """Delay a SIGTERM until the end of this context."""
    received = []
    with _handling_sigterm(lambda *_: received.append(True)):
        yield
    if received:
        signal.raise_signal(signal.SIGTERM)


@contextmanager
def _handling_sigterm(handler: Callable[..., None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # no other thread gets signals
        yield
        return
    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
