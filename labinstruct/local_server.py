"""Serve a page on 127.0.0.1, only to one person's browser.

The URL contains a secret, which other users of the machine do not have. Other sites in the same
browser do not have it either, and their Host and Origin headers are also refused. The URL
stays the same after a restart, so that an open page can send what it could not save.
"""

import hmac
import json
import logging
import re
import secrets
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from labinstruct.files import staged
from labinstruct.listening import open_port, run_app
from labinstruct.schema import Record

logger = logging.getLogger(__name__)

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src blob:; img-src data: blob:; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
HOST = "127.0.0.1"
KINDS = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
# Any port is allowed, because an SSH tunnel can change it.
OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]+)?")

ErrorHandler = Callable[[Request, Any], Response]


@dataclass(frozen=True)
class Page:
    command: str
    """The command that serves it, for messages."""
    html: Path
    """Its script and its style sheet have the same name."""
    routes: Sequence[Route]
    errors: Mapping[type[Exception], ErrorHandler]
    max_body_bytes: int
    edition: str = ""
    """If this changes, so does the URL: what an earlier page sends would mean something else."""


class Change(Record):
    """What a page's outbox adds to each change."""

    version: str | None = None
    """What the page showed before the change."""
    tab: str = ""
    sent_at: float = 0
    """The browser's clock when the change was made."""


class Refused(Exception):
    """The message is shown on the page."""


class ChangeGuard:
    """Lets a change replace only what its author has seen."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[Hashable, tuple[Change, str]] = {}

    @contextmanager
    def saving(
        self,
        subject: Hashable,
        change: Change,
        version: Callable[[], str],
        is_saved: Callable[[], bool],
    ) -> Iterator[None]:
        """A change that `is_saved` already is admitted, because its reply may have been lost."""
        with self._lock:
            latest, result = self._latest.get(subject, (Change(), None))
            if latest.tab == change.tab and change.sent_at < latest.sent_at:
                raise Refused("A later change is already saved.")
            seen = [change.version, result if change.tab and change.tab == latest.tab else None]
            if change.version is not None and version() not in seen and not is_saved():
                raise Refused("This was changed in another place.")
            try:
                yield
            finally:  # also after half a change, so that the page can send it again
                self._latest[subject] = change, version()


class LocalServer:
    """Opens its port at once, so that a command learns of a busy one before it writes anything."""

    def __init__(self, port: int, address_file: Path) -> None:
        self._address_file = address_file
        if not self._reopen(port):
            self._socket, self._secret = open_port(HOST, port), secrets.token_hex(16)

    def _reopen(self, port: int) -> bool:
        """Take the address of the last start, if that can be read, fits `port` and is free."""
        with suppress(OSError, ValueError):
            last_port, self._secret = self._address_file.read_text().split()
            if port in (0, int(last_port)):
                self._socket = open_port(HOST, int(last_port))
                return True
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def serve(self, page: Page) -> None:
        """Print the URL, and answer requests until Ctrl-C or SIGTERM."""
        port = self._socket.getsockname()[1]
        with staged(self._address_file) as stage:
            stage.touch(mode=0o600)
            stage.write_text(f"{port} {self._secret}\n")
        token = hmac.digest(self._secret.encode(), page.edition.encode(), "sha256").hex()
        root = f"/{token[:32]}/"
        not_found = refusal(HTTPStatus.NOT_FOUND, "This page does not exist.")
        cut_off = refusal(HTTPStatus.BAD_REQUEST, "This request was cut off.")
        errors: dict[Any, ErrorHandler] = {LookupError: not_found, ClientDisconnect: cut_off}
        app = Starlette(
            routes=[Mount(root, routes=[*_files_of(page), *page.routes])],
            exception_handlers={**errors, Refused: refusal(HTTPStatus.CONFLICT), **page.errors},
            max_body_size=page.max_body_bytes,
        )
        logger.info(
            "Open this URL in a browser. Each change is saved at once. Press Ctrl-C to stop."
        )
        with suppress(KeyboardInterrupt):
            print(f"http://{HOST}:{port}{root}", flush=True)
            run_app(_guarded(app, root, page.command), self._socket, HEADERS)


def _guarded(app: ASGIApp, root: str, command: str) -> ASGIApp:
    forbidden = PlainTextResponse(
        f"Open the address that `{command}` printed.", HTTPStatus.FORBIDDEN
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        respond = app if _is_from_own_page(Request(scope), root) else forbidden
        await respond(scope, receive, send)

    return guarded


def _is_from_own_page(request: Request, root: str) -> bool:
    host, start = request.headers.get("Host", ""), request["raw_path"][: len(root)]
    return (
        secrets.compare_digest(start, root.encode())
        and OWN_HOST.fullmatch(host) is not None
        and (request.method == "GET" or request.headers.get("Origin") == f"http://{host}")
    )


def json_response(document: Any) -> Response:
    """Starlette's JSONResponse fails on the lone surrogates that a model's text may hold."""
    return Response(json.dumps(document), media_type="application/json")


def refusal(status: HTTPStatus, reason: str | None = None) -> ErrorHandler:
    """Answer an error with this reason, or by default with the error's own message."""
    return lambda _, error: PlainTextResponse(
        (reason or str(error)).encode(errors="replace"), status
    )


def _files_of(page: Page) -> list[Route]:
    def route(name: str, file: Path) -> Route:
        return Route(f"/{name}", lambda _: FileResponse(file, media_type=KINDS[file.suffix]))

    return [
        route("", page.html),
        *(route(f"shared{end}", Path(__file__).with_suffix(end)) for end in (".js", ".css")),
        *(route(file.name, file) for file in map(page.html.with_suffix, (".js", ".css"))),
    ]
