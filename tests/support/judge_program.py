"""A judge's server as a program: `judge_program.py FOLDER ... --port PORT`.

It forwards to the URL in FOLDER/target, and records how it was started. Like vLLM, it has a child.
"""

import json
import os
import subprocess
import sys
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

folder, port = Path(sys.argv[1]), int(sys.argv[sys.argv.index("--port") + 1])
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Handler(BaseHTTPRequestHandler):
    listings = 0

    def do_GET(self):
        Handler.listings += 1
        self.send(200 if Handler.listings > 1 else 503, b"{}")  # at first, it is still loading

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with direct.open((folder / "target").read_text() + "/chat/completions", body) as answer:
            self.send(200, answer.read())

    def send(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)", str(folder)])
start = {"pid": os.getpid(), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "words": sys.argv[2:]}
with (folder / "starts").open("a") as starts:
    print(json.dumps(start), file=starts)
print("the weights are loaded", flush=True)
if (folder / "broken").exists():
    sys.exit("CUDA out of memory")
ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
