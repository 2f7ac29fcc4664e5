"""Start the servers of the judges that have `serve`, on the last GPUs, and stop them at the end."""

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from labinstruct.distributed.gpus import VISIBLE, visible_gpus
from labinstruct.distributed.launch import OWN_WORKER, is_launched, running, tether
from labinstruct.errors import InputError, RunStopped
from labinstruct.llm.credentials import ApiKey
from labinstruct.reward.judges.settings import PORT, SERVED_URLS, VLLM, JudgeSettings
from labinstruct.reward.judges.weights import hub_commit
from labinstruct.signals import sigterm_interrupts
from labinstruct.video.sampling import MAX_FRAMES

logger = logging.getLogger(__name__)

START_SECONDS = 3600  # the first start downloads the weights
STOP_SECONDS = 15
GRACE_SECONDS = 3
LINES_SHOWN = 25
TAIL_BYTES = 8000
VLLM_FLAGS = {
    "--host": "127.0.0.1",
    "--port": PORT,
    "--max-model-len": "131072",  # it holds 128 frames of 720p, or 60 of 1080p
    "--limit-mm-per-prompt": json.dumps({"image": MAX_FRAMES, "video": 0}),
    "--mm-processor-cache-gb": "0",  # no picture repeats, and this cache has crashed servers
    "--max-num-seqs": "64",  # a hybrid model such as Qwen3.5 reserves memory for each
    "--default-chat-template-kwargs": json.dumps({"enable_thinking": False}),
}


@dataclass(frozen=True)
class Server:
    judge: JudgeSettings
    process: "subprocess.Popen[bytes]"
    url: str
    log: Path

    def wait_until_ready(self) -> None:
        import httpx2

        key, deadline = ApiKey(self.judge.key_variable), time.monotonic() + START_SECONDS
        headers = {"Authorization": f"Bearer {key.secret or 'none'}"}
        while self.process.poll() is None:
            try:
                status = httpx2.get(
                    f"{self.url}/models", headers=headers, trust_env=False
                ).status_code
            except httpx2.HTTPError:
                status = None
            if status == 200:
                return
            if status in (401, 403):
                raise InputError(f"The judge's server wants another key. Set {key.variable}.")
            if time.monotonic() > deadline:
                raise self.failure(f"did not answer {self.url}/models within {START_SECONDS} s")
            time.sleep(0.25)
        raise self.failure(f"ended with status {self.process.returncode} before it was ready")

    def failure(self, what: str) -> RunStopped:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - TAIL_BYTES))
            text = ApiKey(self.judge.key_variable).redact(log.read().decode(errors="replace"))
        lines = "".join(f"\n  {line}" for line in text.splitlines()[-LINES_SHOWN:])
        return RunStopped(
            f"The server of the judge {self.judge.model} {what}. These are the last lines of "
            f"{self.log}:{lines}\nThe same command starts it again, and goes on from here."
        )


def to_serve(judges: Sequence[JudgeSettings]) -> list[JudgeSettings]:
    """Judges with the same model and command share a server."""
    return [*{judge.server_key: judge for judge in judges if judge.is_served}.values()]


def command_of(judge: JudgeSettings) -> list[str]:
    """Return the server's command, which still has the placeholder of its port."""
    command = list(judge.serve)
    if judge.serve == (VLLM,):
        flags = VLLM_FLAGS | {"--tensor-parallel-size": str(max(1, judge.gpus))}
        if commit := hub_commit(judge.model):
            flags["--revision"] = commit
        command = [os.environ.get("VLLM") or VLLM, "serve", judge.model]
        command += [word for flag in flags.items() for word in flag]
    if not shutil.which(command[0]):
        remedy = "Install it"
        if judge.serve == (VLLM,):
            remedy = "Install vLLM in an environment of its own, and set VLLM to its program"
        raise InputError(
            f"The judge {judge.model} is served by {command[0]}, but there is no such program. "
            f"{remedy}. To use a server that is running, give the judge's base URL."
        )
    return command


@contextmanager
def serving(judges: Sequence[JudgeSettings], out: Path, gpus_to_leave: int = 0) -> Iterator[None]:
    """Inside this context, these judges answer, also in the processes that this one starts."""
    served = to_serve(judges)
    if not served or OWN_WORKER in os.environ:
        yield
        return
    if is_launched():
        raise InputError(
            f"Under torchrun or accelerate, no server is started for the judge {served[0].model}. "
            "Start it yourself and pass --judge.base-url, or run labinstruct without a launcher."
        )
    commands, gpus = list(map(command_of, served)), visible_gpus()
    if gpus and (taken := sum(judge.gpus for judge in served)) + gpus_to_leave > len(gpus):
        raise InputError(
            f"The judge's server takes {taken} GPU(s) and the video model needs {gpus_to_leave}, "
            f"but {len(gpus)} are visible. Lower the judge's gpus, or serve it on another machine "
            "and give its base URL."
        )
    with ExitStack() as stack:
        servers = []
        for judge, command in zip(served, commands, strict=True):
            first = max(0, len(gpus) - judge.gpus)
            variables = {VISIBLE: ",".join(gpus[first:])} if gpus else {}
            servers.append(_start(judge, command, variables, out, stack))
            gpus = gpus[:first]
        for server in servers:
            server.wait_until_ready()
        logger.info("The judge is ready.")
        os.environ[SERVED_URLS] = json.dumps({s.judge.server_key: s.url for s in servers})
        stack.callback(os.environ.pop, SERVED_URLS)
        with _stopping_if_one_dies(servers):
            yield


def _start(
    judge: JudgeSettings, command: list[str], variables: dict[str, str], out: Path, stack: ExitStack
) -> Server:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    log = out / "logs" / f"judge-{socket.gethostname()}-{judge.server_key[:6]}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    where = f" on GPU {variables[VISIBLE]}" if variables.get(VISIBLE) else ""
    logger.info(f"Starting the judge {judge.model}{where}. Its output goes to {log}.")
    tethered = tether([word.replace(PORT, port) for word in command], GRACE_SECONDS)
    output = stack.enter_context(log.open("ab"))
    process = stack.enter_context(running(tethered, variables, STOP_SECONDS, output))
    return Server(judge, process, f"http://127.0.0.1:{port}/v1", log)


@contextmanager
def _stopping_if_one_dies(servers: Sequence[Server]) -> Iterator[None]:
    """Interrupt the work as SIGTERM does. It would otherwise retry its requests for minutes."""
    ended, worker = threading.Event(), threading.current_thread()

    def dead() -> list[Server]:
        return [server for server in servers if server.process.poll() is not None]

    def watch() -> None:
        while not ended.wait(0.1):
            if dead() and worker is threading.main_thread():
                signal.pthread_kill(worker.ident or 0, signal.SIGTERM)
                return

    watcher = threading.Thread(target=watch, daemon=True)
    try:
        with sigterm_interrupts():
            watcher.start()
            try:
                yield
            finally:
                ended.set()
                watcher.join()
    finally:
        for server in dead():
            raise server.failure(f"has ended with status {server.process.returncode}")
