"""Real processes that run the command line. They are forked with torch loaded, to start quickly."""

import multiprocessing
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from labinstruct.cli import main

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preloaded"])
ON_CPU_AND_LOOPBACK = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
HANG_SECONDS = 600


@dataclass
class Process:
    handle: Any
    log: Path

    @property
    def output(self):
        return self.log.read_text()

    def wait(self):
        """The exit status."""
        self.handle.join(HANG_SECONDS)
        hangs = self.handle.is_alive()
        self.handle.kill()
        assert not hangs, self.output
        return self.handle.exitcode


def start(log, *arguments, environment=None, prepare=None):
    """`prepare` runs in the new process, before the command."""
    variables = dict(os.environ) | ON_CPU_AND_LOOPBACK | (environment or {})
    job = (log, list(map(str, arguments)), variables, prepare)
    handle = FORKS.Process(target=_run, args=job, daemon=True)
    handle.start()
    return Process(handle, log)


def start_ranks(count, folder, *arguments, prepare=None):
    job = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def environment(rank):
        return {k: str(v) for k, v in (job | {"RANK": rank, "LOCAL_RANK": rank}).items()}

    return [
        start(folder / f"rank{n}.log", *arguments, environment=environment(n), prepare=prepare)
        for n in range(count)
    ]


def finish(processes, status=0):
    statuses = [process.wait() for process in processes]
    assert max(statuses) == status, "\n".join(process.output for process in processes)


def command_lines():
    """Those of all processes that are alive."""
    return [" ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"])]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _run(log, arguments, environment, prepare):
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR is read again
    # An earlier test's W&B service would outlive a kill, and hold on to the run.
    os.environ.pop("WANDB_SERVICE", None)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    sys.exit(main(arguments))
