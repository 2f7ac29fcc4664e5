"""Serve a page on 127.0.0.1, only to one person's browser.

The URL contains a secret, which other users of the machine do not have. Other sites in the same
browser do not have it either, and their Host and Origin headers are also refused.
"""

import json
import os
import re
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from labinstruct.errors import InputError

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src blob:; img-src data: blob:; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
KINDS = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
# Any port is allowed, because an SSH tunnel can change it.
OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]+)?")
SHUTDOWN_SECONDS = 5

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


class LocalServer:
    """Opens its port at once, so that a command learns of a busy one before it writes anything."""

    def __init__(self, port: int) -> None:
        try:
            self._socket = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise InputError(
                f"--port is {port}, which cannot be opened: {os.strerror(error.errno or 0)}. "
                "Choose another port."
            ) from None
        # Otherwise a reply's body waits until the browser has acknowledged its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._root = f"/{secrets.token_urlsafe(16)}/"
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}{self._root}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def serve(self, page: Page) -> None:
        """Answer requests until Ctrl-C or SIGTERM."""
        not_found = refusal(HTTPStatus.NOT_FOUND, "This page does not exist.")
        cut_off = refusal(HTTPStatus.BAD_REQUEST, "This request was cut off.")
        errors: dict[Any, ErrorHandler] = {LookupError: not_found, ClientDisconnect: cut_off}
        app = Starlette(
            routes=[Mount(self._root, routes=[*_files_of(page), *page.routes])],
            exception_handlers={**errors, **page.errors},
            max_body_size=page.max_body_bytes,
        )
        config = uvicorn.Config(
            self._guarded(app, page.command),
            headers=list(HEADERS.items()),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,  # it would print the secret
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        uvicorn.Server(config).run([self._socket])

    def _guarded(self, app: ASGIApp, command: str) -> ASGIApp:
        forbidden = PlainTextResponse(
            f"Open the address that `{command}` printed.", HTTPStatus.FORBIDDEN
        )

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            respond = app if self._is_from_own_page(Request(scope)) else forbidden
            await respond(scope, receive, send)

        return guarded

    def _is_from_own_page(self, request: Request) -> bool:
        host, start = request.headers.get("Host", ""), request["raw_path"][: len(self._root)]
        return (
            secrets.compare_digest(start, self._root.encode())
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
        route("shared.css", Path(__file__).with_suffix(".css")),
        *(route(file.name, file) for file in map(page.html.with_suffix, (".js", ".css"))),
    ]
