"""Serve the rating page on 127.0.0.1, only to one rater's browser.

The URL contains a secret, which other users of the machine do not have. Other sites in the same
browser do not have it either, and their Host and Origin headers are also refused.
"""

import json
import logging
import re
import secrets
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from labinstruct.errors import InputError
from labinstruct.rating.session import RatingSession, Refused, SentAnswer
from labinstruct.video.decoding import VideoError

logger = logging.getLogger(__name__)

STATIC = Path(__file__).with_name("static")
PAGE = {
    "": ("rate.html", "text/html; charset=utf-8"),
    "rate.js": ("rate.js", "text/javascript"),
    "rate.css": ("rate.css", "text/css"),
}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src blob:; img-src data:; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# Any port is allowed, because an SSH tunnel can change it.
OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]+)?")
VIDEO = re.compile(r"videos/([0-9]{1,6})(/file|/skip)?")
MAX_ANSWER_BYTES = 4096


class RatingServer(ThreadingHTTPServer):
    session: RatingSession

    def __init__(self, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), Handler)
        except OSError as error:
            raise InputError(
                f"--port is {port}, which cannot be opened: {error.strerror}. Choose another port."
            ) from None
        self.root = f"/{secrets.token_urlsafe(16)}/"
        self.url = f"http://127.0.0.1:{self.server_port}{self.root}"

    def serve(self, session: RatingSession) -> None:
        self.session = session
        self.serve_forever()


class Handler(BaseHTTPRequestHandler):
    server: RatingServer
    timeout = 60

    def do_GET(self) -> None:
        self._serve(writes=False)

    def do_POST(self) -> None:
        self._serve(writes=True)

    def log_message(self, *_: Any) -> None:
        """Log nothing. The default would print the secret URL, and a line for every answer."""

    def _serve(self, writes: bool) -> None:
        root, host = self.server.root, self.headers.get("Host", "")
        knows_secret = secrets.compare_digest(self.path[: len(root)].encode(), root.encode())
        is_own_page = not writes or self.headers.get("Origin") == f"http://{host}"
        if not (knows_secret and OWN_HOST.fullmatch(host) and is_own_page):
            return self._refuse(HTTPStatus.FORBIDDEN, "Open the address that `rate` printed.")
        try:
            handle = self._post if writes else self._get
            handle(self.path.removeprefix(root))
        except Refused as reason:
            self._refuse(HTTPStatus.CONFLICT, str(reason))
        except VideoError:
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, "The video cannot be read.")
        except LookupError:
            self._refuse(HTTPStatus.NOT_FOUND, "This page does not exist.")
        # The full messages go only to the terminal, because their paths would reveal the model.
        except InputError as error:
            logger.warning(error)
            self._refuse(HTTPStatus.BAD_REQUEST, "A saved answer is not valid. See the terminal.")
        except ValueError:
            self._refuse(HTTPStatus.BAD_REQUEST, "This answer is not valid.")
        except OSError as error:
            logger.warning(error)
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, f"{error.strerror}.")
        return None

    def _get(self, route: str) -> None:
        session = self.server.session
        if route == "videos":
            self._send_json(session.progress())
        elif not (found := VIDEO.fullmatch(route)):
            name, kind = PAGE[route]
            self._send((STATIC / name).read_bytes(), kind)
        elif found[2] == "/file":
            self._send(session.video(int(found[1])), "video/mp4")
        elif found[2]:
            raise KeyError(route)
        else:
            self._send_json(session.questions(int(found[1])))

    def _post(self, route: str) -> None:
        if not (found := VIDEO.fullmatch(route)) or found[2] == "/file":
            raise KeyError(route)
        if not 0 < (length := int(self.headers.get("Content-Length", 0))) <= MAX_ANSWER_BYTES:
            raise ValueError(length)
        session, position, body = self.server.session, int(found[1]), self.rfile.read(length)
        if found[2]:
            session.skip(position)
        else:
            session.answer(position, SentAnswer.model_validate_json(body))
        self._send_json({"state": session.state(position)})

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(reason.encode(), "text/plain", status)

    def _send_json(self, document: Any) -> None:
        self._send(json.dumps(document).encode(), "application/json")

    def _send(self, body: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        with suppress(ConnectionError):  # the browser has dropped the request
            self.send_response(status)
            own = {"Content-Type": kind, "Content-Length": str(len(body))}
            for name, value in (HEADERS | own).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
