"""Apply rate limits and spending caps to paid requests, and record what they use."""

import errno
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Self

from labinstruct.errors import MAKE_ROOM, RunStopped
from labinstruct.files import write_json
from labinstruct.llm.usage import Limits, Usage
from labinstruct.schema import Record, read_record

FORMAT = 1


class UsageRecord(Record):
    """The usage of one process. Each process writes its own file, so no lock is needed."""

    format: int = FORMAT
    usage: Usage


def used_so_far(folder: Path, without: Path | None = None) -> Usage:
    files = set(folder.glob("[!.]*")) - {without}
    return sum((read_record(UsageRecord, file, FORMAT).usage for file in files), Usage())


class Meter:
    """Each of a job's `processes` gets an equal share of the rates and of the remaining budget."""

    def __init__(
        self, limits: Limits | None = None, folder: Path | None = None, processes: int = 1
    ) -> None:
        self.limits = limits or Limits()
        self.earlier = used_so_far(folder) if folder else Usage()
        self.used = Usage()
        self._file = folder / secrets.token_hex(8) if folder else None
        self._processes = processes
        self._largest = self.earlier.per_request
        self._in_flight: list[Usage] = []
        self._next_request_at = 0.0
        self._stopped: Exception | None = None
        self._failed_write: RunStopped | None = None
        self._changed = threading.Condition()

    @contextmanager
    def request(self, estimate: Usage) -> Iterator[Callable[[Usage], None]]:
        """Wait until a request may be sent, and yield the function that records its usage."""
        reserved = self._admit(estimate)
        try:
            yield self._record_usage
        finally:
            with self._changed:
                self._in_flight.remove(reserved)
                self._changed.notify_all()

    def pause_all(self, seconds: float) -> None:
        with self._changed:
            self._next_request_at = max(self._next_request_at, monotonic() + seconds)

    def sleep(self, seconds: float) -> None:
        """Sleep, but wake up early if the meter is stopped."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped, seconds)

    def stop(self, reason: Exception) -> None:
        """Let the requests in flight finish. All other requests raise `reason`."""
        with self._changed:
            self._stopped = self._stopped or reason
            self._changed.notify_all()

    def resumed(self) -> Self:
        """Admit requests again, and count what other processes have used meanwhile."""
        self._stopped = self._failed_write = None
        if self._file:
            self.earlier = used_so_far(self._file.parent, without=self._file)
        return self

    def raise_if_stopped(self) -> None:
        if self._stopped:
            raise self._stopped

    @contextmanager
    def saving(self, path: Path) -> Iterator[None]:
        """Stop all spending if this write fails.

        The error is held back until `raise_if_write_failed`, so that an answer that is paid for
        still reaches its other files.
        """
        try:
            yield
        except OSError as error:
            remedy = "Make it writable, and run the same command again."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                remedy = MAKE_ROOM
            failure = RunStopped(
                f"{path} cannot be written ({error.strerror or error}), so no more requests were "
                f"sent. {remedy}"
            )
            self._failed_write = self._failed_write or failure
            self.stop(failure)

    def raise_if_write_failed(self) -> None:
        if self._failed_write:
            raise self._failed_write

    def _admit(self, estimate: Usage) -> Usage:
        with self._changed:
            while not self._stopped:
                expected = estimate.at_least(self._largest)
                projected = sum(self._in_flight, self.used + expected)
                cap = self.limits.exceeded_by(self.earlier + projected * self._processes)
                # Under a cap, the first request is sent alone, to test the estimate.
                is_first_under_cap = self.limits.is_capped and not self.used.requests
                if self._in_flight and (cap or is_first_under_cap):
                    self._changed.wait()
                elif cap:
                    self.stop(self._cap_reached(cap))
                elif (wait := self._next_request_at - monotonic()) > 0:
                    self._changed.wait(wait)
                else:
                    self.pause_all(self.limits.seconds_taken_by(expected * self._processes))
                    self._in_flight.append(expected)
                    return expected
            raise self._stopped

    def _record_usage(self, usage: Usage) -> None:
        with self._changed:
            self.used += usage
            self._largest = self._largest.at_least(usage)
            if self._file:
                with self.saving(self._file):
                    write_json(self._file, {"format": FORMAT, "usage": asdict(self.used)})

    def _cap_reached(self, cap: str) -> RunStopped:
        total = used_so_far(self._file.parent) if self._file else self.used
        return RunStopped(
            f"One more request could exceed {cap}. The usage so far is "
            f"{self.limits.describe(total)}. Raise the cap, and run the same command again."
        )
