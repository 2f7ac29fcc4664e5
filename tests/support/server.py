"""An OpenAI-compatible judge on loopback, whose behaviour a test sets."""

import base64
import io
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from tests.support.data import reply


@dataclass
class Request:
    body: dict
    authorization: str

    @property
    def parts(self):
        return self.body["messages"][1]["content"]

    @property
    def text(self):
        return self.parts[-1]["text"]

    @property
    def task(self):
        return re.search(r'"task_id": "(.*?)"', self.text)[1]

    @property
    def ids(self):
        return list(dict.fromkeys(re.findall(r'"qa_id": "(q\d+)"', self.text)))

    @property
    def jpegs(self):
        return [base64.b64decode(p["image_url"]["url"].split(",")[1]) for p in self.parts[:-1]]

    @property
    def images(self):
        return [Image.open(io.BytesIO(jpeg)) for jpeg in self.jpegs]


DROP = None, None


def completion(content, finish_reason="stop", usage=None, **message):
    text = json.dumps(content) if isinstance(content, dict) else content
    choice = {"finish_reason": finish_reason, "message": {"content": text, **message}}
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return 200, {"choices": [choice], "usage": counts and counts | {"total_tokens": sum(usage)}}


def error(status, message="it went wrong", **details):
    return status, {"error": {"message": message, **details}}


class JudgeServer:
    def __init__(self, port=0):
        self.requests = []
        self.headers = {"retry-after-ms": "1"}
        self.respond = lambda request: completion(reply(request.ids))
        self.listing_status = 404
        self.listing_message = None
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_error(outer.listing_status, outer.listing_message)

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                request = Request(body, self.headers["Authorization"])
                outer.requests.append(request)
                status, document = outer.respond(request)
                if status is None:
                    return
                content = document if isinstance(document, bytes) else json.dumps(document).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(content)))
                for name, value in outer.headers.items():
                    self.send_header(name, value)
                with suppress(ConnectionError):  # the client has given up
                    self.end_headers()
                    self.wfile.write(content)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self._server.socket.listen(128)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
