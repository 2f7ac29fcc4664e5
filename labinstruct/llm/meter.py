"""Every paid request passes here: it waits for its turn, and is counted."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from time import monotonic

from labinstruct.errors import RunStopped
from labinstruct.files import write_json
from labinstruct.llm.usage import Limits, Usage
from labinstruct.schema import Record, read_record

FORMAT = 1


class LedgerEntry(Record):
    """What one process has used. Each writes its own file, so none needs a lock."""

    format: int = FORMAT
    usage: Usage


def used_so_far(ledger: Path) -> Usage:
    return sum((read_record(LedgerEntry, f, FORMAT).usage for f in ledger.glob("[!.]*")), Usage())


class Meter:
    """Each of a job's `processes` takes an equal part of the rates and of what the cap leaves."""

    def __init__(
        self, limits: Limits | None = None, ledger: Path | None = None, processes: int = 1
    ) -> None:
        self.limits = limits or Limits()
        self.earlier = used_so_far(ledger) if ledger else Usage()
        self.used = Usage()
        self._file = ledger / secrets.token_hex(8) if ledger else None
        self._processes = processes
        self._largest = self.earlier.per_request
        self._in_flight: list[Usage] = []
        self._next_turn = 0.0
        self._stopped: Exception | None = None
        self._changed = threading.Condition()

    @contextmanager
    def request(self, estimate: Usage) -> Iterator[Callable[[Usage], None]]:
        """Wait until a request may go out. Yields the function to call with what it used."""
        reserved = self._admit(estimate)
        try:
            yield self._count
        finally:
            with self._changed:
                self._in_flight.remove(reserved)
                self._changed.notify_all()

    def hold_all(self, seconds: float) -> None:
        with self._changed:
            self._next_turn = max(self._next_turn, monotonic() + seconds)

    def sleep(self, seconds: float) -> None:
        """Until then, or until the meter is stopped."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped, seconds)

    def stop(self, reason: Exception) -> None:
        """Requests in flight go on. All others raise `reason`."""
        with self._changed:
            self._stopped = self._stopped or reason
            self._changed.notify_all()

    def _admit(self, estimate: Usage) -> Usage:
        with self._changed:
            while not self._stopped:
                expected = estimate.at_least(self._largest)
                ahead = sum(self._in_flight, self.used + expected)
                cap = self.limits.exceeded_by(self.earlier + ahead * self._processes)
                # Under a cap, the first request goes alone: it shows how good the estimate is.
                unproven = self.limits.is_capped and not self.used.requests
                if self._in_flight and (cap or unproven):
                    self._changed.wait()
                elif cap:
                    self.stop(self._cap_reached(cap))
                elif (wait := self._next_turn - monotonic()) > 0:
                    self._changed.wait(wait)
                else:
                    self.hold_all(self.limits.seconds_taken_by(expected * self._processes))
                    self._in_flight.append(expected)
                    return expected
            raise self._stopped

    def _count(self, usage: Usage) -> None:
        with self._changed:
            self.used += usage
            self._largest = self._largest.at_least(usage)
            if self._file:
                write_json(self._file, {"format": FORMAT, "usage": asdict(self.used)})

    def _cap_reached(self, cap: str) -> RunStopped:
        total = used_so_far(self._file.parent) if self._file else self.used
        return RunStopped(
            f"One more request could take the judge past {cap}. So far: "
            f"{self.limits.describe(total)}. Raise the cap, and run the same command again."
        )
