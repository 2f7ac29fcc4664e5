"""A Hub on loopback that serves one repository, and a server of plain files in GitHub's place."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def serve_hub(commits, repository="lab/set"):
    """`commits` holds files by path, by commit hash. The last is the newest."""

    def respond(path):
        if f"/{repository}" not in path:
            code = "GatedRepo" if "gated" in path or "Guardrail" in path else "RepoNotFound"
            return b"{}", 401, {"X-Error-Code": code}
        kind, revision, name = [*path.split(f"/{repository}")[1].split("/", 3)[1:], "", "", ""][:3]
        commit = list(commits)[-1] if revision in ("", "main") else revision
        if (files := commits.get(commit)) is None:
            return b"{}", 404, {"X-Error-Code": "RevisionNotFound"}
        oids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "resolve" and name not in files:
            return b"{}", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        if kind == "resolve":
            return files[name], 200, {"X-Repo-Commit": commit, "ETag": oids[name]}
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in files]
        info = {"id": repository, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return json.dumps(tree if kind == "tree" else info).encode(), 200, {}

    return _serve(respond)


def serve_files(files):
    return _serve(lambda path: (files[path[1:]], 200, {}) if path[1:] in files else (b"", 404, {}))


@contextmanager
def _serve(respond):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            content, status, headers = respond(unquote(urlsplit(self.path).path))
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
