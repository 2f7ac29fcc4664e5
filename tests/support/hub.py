"""A Hub on loopback that serves one data set, `lab/set`."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextmanager
def serve_hub(commits):
    """`commits` holds files by path, by commit hash. The last is the newest."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            if "/datasets/lab/set" not in path:
                code = "GatedRepo" if "gated" in path or "Guardrail" in path else "RepoNotFound"
                return self._send(b"{}", 401, {"X-Error-Code": code})
            kind, revision, name = [*path.split("/lab/set")[1].split("/", 3)[1:], "", "", ""][:3]
            commit = list(commits)[-1] if revision in ("", "main") else revision
            if (files := commits.get(commit)) is None:
                return self._send(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
            oids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
            if kind == "resolve":
                return self._send(files[name], 200, {"X-Repo-Commit": commit, "ETag": oids[name]})
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in files
            ]
            info = {"id": "lab/set", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self._send(json.dumps(tree if kind == "tree" else info).encode(), 200, {})

        def _send(self, content, status, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(content))}).items():
                self.send_header(name, value)
            self.end_headers()
            return content

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
