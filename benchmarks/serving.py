"""`serve` with 64 clients and a slow judge: its throughput over that in process, and its memory.

python benchmarks/serving.py
"""

import base64
import io
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import numpy as np
from inputs import write_tasks
from judging import CONCURRENCY, SlowJudge
from PIL import Image

from labinstruct import ApiJudge, ChecklistReward
from labinstruct.video.clip import Clip

CLIENTS, VIDEOS = 64, 96
FEW_CLIENTS, FEW_VIDEOS = 8, 24
FPS = 16


class SlowerJudge(SlowJudge):
    seconds = 6  # then a third of a core decodes PNG frames as fast as they are judged


def rollout() -> np.ndarray:
    """A pan over a texture, at the size and length of the Wan 2.2 recipe's Level 1 rollouts."""
    blobs = np.random.default_rng(0).integers(0, 256, (16, 40, 3), np.uint8)
    scene = np.asarray(Image.fromarray(blobs).resize((640, 256), Image.Resampling.BICUBIC))
    return np.stack([scene[:, 2 * n : 2 * n + 448] for n in range(65)])


def png(frame: np.ndarray) -> str:
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def requests_by_route(video: np.ndarray) -> dict[str, bytes]:
    """Each has TASK in place of a task's id. Another task is never answered from the cache."""
    turn = {"text": "TASK", "video_b64": base64.b64encode(Clip(video, FPS).to_mp4()).decode()}
    documents = {
        "score": {"requests": [{"history": [turn], "required_rewards": ["labinstruct"]}]},
        "compute": {"prompt": ["TASK"], "video": [list(map(png, video))]},
    }
    return {route: json.dumps(document).encode() for route, document in documents.items()}


def seconds_of(url: str, body: bytes, ids: list[str], clients: int) -> float:
    def ask(id_: str) -> None:
        answer = client.post(url, content=body.replace(b"TASK", id_.encode(), 1))
        assert not any(answer.raise_for_status().json().get("errors", [])), answer.text

    with httpx2.Client(timeout=600, trust_env=False) as client, ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        list(pool.map(ask, ids))
        return time.perf_counter() - started


def peak_kib(process: subprocess.Popen) -> int:
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


if __name__ == "__main__":
    judge = ThreadingHTTPServer(("127.0.0.1", 0), SlowerJudge)
    threading.Thread(target=judge.serve_forever, daemon=True).start()
    judge_url, video = f"http://127.0.0.1:{judge.server_port}/v1", rollout()
    with TemporaryDirectory() as folder:
        ids = [task.id for task in write_tasks(Path(folder, "data"), VIDEOS + FEW_VIDEOS)]
        reward = ChecklistReward(
            ApiJudge("slow", judge_url), data=Path(folder, "data"), concurrency=CONCURRENCY
        )
        started = time.perf_counter()
        assert not reward(ids[:VIDEOS], [video] * VIDEOS, fps=FPS).failures
        in_process = time.perf_counter() - started

        for route, body in requests_by_route(video).items():
            flags = f"--data data --out {route} --fps {FPS} --port 0 --judge.model slow"
            flags += f" --judge.base-url {judge_url} --judge.concurrency {CONCURRENCY}"
            command = [sys.executable, "-m", "labinstruct", "serve", *flags.split()]
            with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
                try:
                    url = f"{server.stdout.readline().strip()}/{route}"
                    seconds_of(url, body, ids[VIDEOS:], FEW_CLIENTS)
                    small_peak = peak_kib(server)
                    seconds = seconds_of(url, body, ids[:VIDEOS], CLIENTS)
                    peak = peak_kib(server)
                finally:
                    server.terminate()
            print(f"/{route}: throughput over that in process: {in_process / seconds:.2f}")
            print(
                f"/{route}: peak memory with {CLIENTS} clients and {VIDEOS} videos, over that with "
                f"{FEW_CLIENTS} and {FEW_VIDEOS}: {peak / small_peak:.2f}"
            )
