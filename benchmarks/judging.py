"""`judge` against a server of fixed latency: its time over the ideal, and its memory.

python benchmarks/judging.py
"""

import json
import math
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import write_tasks, write_videos
from peak_memory import peak_kib

LATENCY_SECONDS = 3
CONCURRENCY = 4


class SlowJudge(BaseHTTPRequestHandler):
    seconds = LATENCY_SECONDS

    def do_POST(self) -> None:
        due = time.monotonic() + self.seconds
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        ids = re.findall(r'"qa_id": "(q\d+)"', request["messages"][-1]["content"][-1]["text"])
        reply = json.dumps({"qa_results": [{"qa_id": id_, "verdict": "yes"} for id_ in ids]})
        time.sleep(max(0, due - time.monotonic()))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    def log_message(self, *_: object) -> None:
        pass


def seconds_and_peak(count: int, url: str) -> tuple[float, int]:
    with TemporaryDirectory() as folder:
        write_videos(Path(folder, "videos"), write_tasks(Path(folder, "data"), count))
        flags = f"--data data --videos videos --out out --model slow --concurrency {CONCURRENCY}"
        started = time.perf_counter()
        peak = peak_kib("judge", *flags.split(), "--base-url", url, cwd=Path(folder))
        return time.perf_counter() - started, peak


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), SlowJudge)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1"
    (_, small_peak), (seconds, peak) = (seconds_and_peak(count, url) for count in (20, 204))
    ideal = math.ceil(204 / CONCURRENCY) * LATENCY_SECONDS
    print(f"Time for 204 videos over the ideal: {seconds / ideal:.2f}")
    print(f"Peak memory for 204 videos over that for 20: {peak / small_peak:.2f}")
