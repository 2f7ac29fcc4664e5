"""Read W&B's offline files, and upload them with `wandb sync` to a stand-in on loopback."""

import gzip
import json
import os
import subprocess
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from labinstruct.train.monitor.wandb_parts import whole_records


def records(run, kind):
    """The records of one kind, such as `history`, in all of a run's offline parts."""
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    found = (record for file in files for record in whole_records(file)[0])
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def media(run, entry):
    """The table or chart that an entry of the history or the summary names."""
    return json.loads(next(run.glob(f"wandb/offline-run-*/files/{entry['path']}")).read_text())


class WandbService:
    """It keeps one run, whose files are lists of lines that a client writes at an offset."""

    def __init__(self):
        self.requests, self.ids, self.config = [], set(), {}
        self.files = defaultdict(dict)
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if self.headers["Content-Encoding"] == "gzip":
                    body = gzip.decompress(body)
                outer.requests.append(self.path)
                answer = {}
                if self.path == "/graphql":
                    answer = {"data": outer._query(json.loads(body))}
                elif self.path.endswith("/file_stream"):
                    for name, chunk in (json.loads(body).get("files") or {}).items():
                        outer.files[name].update(enumerate(chunk["content"], chunk["offset"]))
                content = json.dumps(answer).encode()
                self.send_response(200)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            do_PUT = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def history(self):
        return [json.loads(line) for _, line in sorted(self.files["wandb-history.jsonl"].items())]

    @property
    def summary(self):
        lines = self.files["wandb-summary.json"]
        return json.loads(lines[max(lines)]) if lines else {}

    def environment(self, home):
        """Variables with which W&B knows no account and no host but this one."""
        kept = {name: value for name, value in os.environ.items() if "WANDB" not in name}
        folders = ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME")
        return kept | {
            **dict.fromkeys(folders, str(home)),
            "NETRC": str(home / "netrc"),
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_BASE_URL": self.url,
        }

    def sync(self, run, home):
        """Run the command that `train` prints, and return its output."""
        parts = sorted(run.glob("wandb/offline-run-*"))
        done = subprocess.run(
            [sys.executable, "-m", "wandb", "sync", *parts],
            env=self.environment(home) | {"WANDB_API_KEY": "0" * 40},
            cwd=home,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    def _query(self, request):
        name, given = request.get("operationName"), request.get("variables") or {}
        if name == "UpsertBucket":
            self.ids.add(given["name"])
            self.config = json.loads(given.get("config") or "null") or self.config
            project = {"id": "p", "name": "labinstruct", "entity": {"id": "e", "name": "team"}}
            run = {"id": "r", "name": given["name"], "project": project}
            return {"upsertBucket": {"bucket": run}}
        if name == "RunResumeStatus":
            run = {
                "id": "r",
                "name": given["name"],
                "config": json.dumps(self.config),
                "wandbConfig": '{"t": {}}',
                "summaryMetrics": json.dumps(self.summary),
                "historyLineCount": len(self.history),
                "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
                "eventsLineCount": len(self.files["wandb-events.jsonl"]),
                "eventsTail": "[]",
                "logLineCount": 0,
            }
            return {"model": {"bucket": run if given["name"] in self.ids else None}}
        if name == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/file"} for file in given["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if name == "CreateArtifact":  # the service has its files already
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {}}
            return {"createArtifact": {"artifact": artifact}}
        return {"viewer": {"id": "u", "entity": "team", "username": "user"}}
