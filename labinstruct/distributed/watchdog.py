"""Name the process of a job that hangs, and end the job.

Processes may have to wait for each other for hours, so no collective can have a short timeout.
Instead, each process posts a heartbeat while it makes progress, and reads those of the others.
"""

import faulthandler
import os
import socket
import sys
import time
from itertools import count
from threading import Event, Thread

import torch.distributed as dist

from labinstruct.liveness import made_progress

BEATS_PER_TIMEOUT = 10
MAX_BEAT_SECONDS = 5


class Watchdog:
    def __init__(self, rank: int, processes: int, timeout: float) -> None:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # The watchdog has its own connection to the store, so that it never blocks a collective.
        self._store = dist.TCPStore(address, port)  # type: ignore[attr-defined]
        self._rank, self._timeout = rank, timeout
        self._interval = min(MAX_BEAT_SECONDS, timeout / BEATS_PER_TIMEOUT)
        self._beats = [b""] * processes
        self._last_seen = [time.monotonic()] * processes
        self._stopped = Event()
        self._post(0)
        # There are two threads, because a request to a frozen store never returns.
        self._threads = [Thread(target=job, daemon=True) for job in (self._listen, self._watch)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self._interval)

    def _post(self, beat: int) -> None:
        self._store.set(f"heartbeat/{self._rank}", f"{socket.gethostname()} {beat}")

    def _listen(self) -> None:
        keys = [f"heartbeat/{rank}" for rank in range(len(self._beats))]
        for number in count(1):
            if self._stopped.wait(self._interval):
                return
            try:
                if made_progress():
                    self._post(number)
                beats = self._store.multi_get(keys)
            except dist.DistError:  # the store's process has ended; the next collective reports it
                self._stopped.set()
                return
            for rank, beat in enumerate(beats):
                if beat != self._beats[rank]:
                    self._beats[rank], self._last_seen[rank] = beat, time.monotonic()

    def _watch(self) -> None:
        while not self._stopped.wait(self._interval):
            now = time.monotonic()
            if any(now - seen > self._timeout for seen in self._last_seen):
                # Ranks whose heartbeats stopped at about the same time are named together.
                late = self._timeout - 3 * self._interval
                self._end([rank for rank, seen in enumerate(self._last_seen) if now - seen > late])

    def _end(self, silent: list[int]) -> None:
        hosts = (self._beats[rank].decode().partition(" ")[0] for rank in silent)
        names = ", ".join(f"rank {r} on {host}" for r, host in zip(silent, hosts, strict=True))
        if len(silent) == len(self._beats):
            names = "any process (rank 0 carries the heartbeats, and may have frozen)"
        print(
            f"labinstruct: no progress for {self._timeout:g} s from {names}. The job is ended, and "
            "the same command resumes it. If the process was only slow, raise the hang timeout "
            "(train.hang_timeout, or --hang-timeout).",
            file=sys.stderr,
            flush=True,
        )
        if self._rank in silent:
            faulthandler.dump_traceback()
        time.sleep(3 * self._interval)  # let the other ranks print this before the sockets close
        os._exit(1)  # an exception cannot interrupt a thread that hangs
