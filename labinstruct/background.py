"""Do work on the CPU in a thread, so that the GPU does not wait for it."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


class Background:
    """Runs calls in order. A call's error is raised by a later `submit`, or by `wait`.

    Use it in a `with` block. Even after an error, the block ends only when all calls have ended.
    """

    def __init__(self, backlog: int) -> None:
        """`submit` waits while this many calls are unfinished, which limits their memory."""
        self._backlog = backlog
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="background")
        self._pending: deque[Future[Any]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._pool.shutdown()
        if error is None:
            self.wait()

    def submit(self, call: Callable[..., object], *arguments: object) -> None:
        while self._pending and (self._pending[0].done() or len(self._pending) >= self._backlog):
            self._pending.popleft().result()
        self._pending.append(self._pool.submit(call, *arguments))

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()
