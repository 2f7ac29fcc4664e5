"""Start processes that cannot outlive this one, such as the workers of a job, and join a job."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from labinstruct.distributed.world import ALONE, World
from labinstruct.errors import require_within
from labinstruct.extras import require_extra
from labinstruct.liveness import MAX_HANG_TIMEOUT

OWN_WORKER = "LABINSTRUCT_WORKER"
# After SIGTERM, the workers finish saving and collect the judge's answers in flight. Slurm's notice
# comes 300 seconds before the end.
SHUTDOWN_SECONDS = 280
# The shell becomes the command, and leaves a watcher in its process group. The watcher reads a pipe
# that only we hold open. So however we end, even by SIGKILL, it wakes up and ends the group.
TETHER = """
grace=$1; shift; exec 3<&0
(trap '' TERM; read _ <&3; kill -TERM 0; sleep "$grace"; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-
"""


def is_launched() -> bool:
    """Say whether a launcher has started this process: torchrun, accelerate, or `run_workers`."""
    return "WORLD_SIZE" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ


def join_world(hang_timeout: float, on_cpu: bool = False) -> World:
    """Join the processes that a launcher such as torchrun has started, if there are any."""
    require_within("--hang-timeout", hang_timeout, 1, MAX_HANG_TIMEOUT)
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return ALONE
    require_extra("train", "A job of several processes")
    from labinstruct.distributed.torch_world import TorchWorld

    return TorchWorld.join(hang_timeout, on_cpu)


def has_several_nodes() -> bool:
    """torch's launcher takes each of its flags from a variable, as slurm.sbatch sets them."""
    return os.environ.get("PET_NNODES", "1") != "1"


def tether(command: Sequence[str], grace_seconds: int = 0) -> list[str]:
    return ["sh", "-c", TETHER, "tether", str(grace_seconds), *command]


@contextmanager
def running(
    command: Sequence[str], variables: Mapping[str, str], patience: float, log: IO[bytes] | None
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a tethered command. At the end it gets SIGTERM, and `patience` seconds to exit.

    It has its own session, so Ctrl-C reaches only us, and we decide what stops first.
    """
    with subprocess.Popen(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            try:
                _signal_group(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(patience)
            finally:
                _signal_group(process.pid, signal.SIGKILL)


def run_workers(arguments: Sequence[str], count: int, variables: Mapping[str, str]) -> int:
    """Run `labinstruct ARGUMENTS` in `count` processes, and return the job's exit status."""
    defaults = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SHUTDOWN_SECONDS)}
    flags = ["--nproc-per-node", str(count), "--no-python"]
    if not has_several_nodes():
        flags += ["--standalone", "--local-addr", "127.0.0.1"]
        # gloo would choose an interface by the host's name, which need not resolve.
        defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    variables = {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **variables,
        OWN_WORKER: "1",
        "PYTHONPATH": os.pathsep.join(sys.path),  # with -P, the workers import what we import
    }
    python = [sys.executable, "-u", "-P", "-m"]
    # The launcher gives each worker a session, so each needs a watcher. They inherit the pipe.
    worker = tether([*python, "labinstruct", *arguments])
    launcher = tether([*python, "labinstruct.distributed.elastic", *flags, *worker])
    with running(launcher, variables, SHUTDOWN_SECONDS + 10, log=None) as job:
        status = job.wait()
    return status if status >= 0 else 1


def _signal_group(leader: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):  # the group has ended
        os.killpg(leader, number)
