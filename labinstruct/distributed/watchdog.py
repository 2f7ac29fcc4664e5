"""Name the process of a job that hangs, and end the job.

Processes may rightly wait for each other for hours, so no collective can have a short time-out.
Instead, each process posts a heartbeat for as long as it gets on, and all read each other's.
"""

import faulthandler
import os
import socket
import sys
import time
from itertools import count
from threading import Event, Thread

import torch.distributed as dist

from labinstruct.liveness import is_getting_on

BEATS_PER_TIMEOUT = 10
MAX_BEAT_SECONDS = 5


class Watchdog:
    def __init__(self, rank: int, processes: int, timeout: float) -> None:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # Its own connection to the job's store, so that it is never in a collective's way.
        self._store = dist.TCPStore(address, port)  # type: ignore[attr-defined]
        self._rank, self._timeout = rank, timeout
        self._interval = min(MAX_BEAT_SECONDS, timeout / BEATS_PER_TIMEOUT)
        self._beats = [b""] * processes
        self._heard = [time.monotonic()] * processes
        self._stopped = Event()
        self._post(0)
        # Two threads, because asking a store that has frozen never returns.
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
                if is_getting_on():
                    self._post(number)
                beats = self._store.multi_get(keys)
            except dist.DistError:  # the store's process has ended, as the next collective says
                self._stopped.set()
                return
            for rank, beat in enumerate(beats):
                if beat != self._beats[rank]:
                    self._beats[rank], self._heard[rank] = beat, time.monotonic()

    def _watch(self) -> None:
        while not self._stopped.wait(self._interval):
            now = time.monotonic()
            if any(now - heard > self._timeout for heard in self._heard):
                # Those that fell silent at about the same time are named together.
                late = self._timeout - 3 * self._interval
                self._end([rank for rank, heard in enumerate(self._heard) if now - heard > late])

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
        time.sleep(3 * self._interval)  # so that the others name it too, before sockets close
        os._exit(1)  # a thread that hangs takes no exception
