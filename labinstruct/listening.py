"""Open a port, and run a web application on it."""

import socket
from collections.abc import Mapping

import uvicorn
from starlette.types import ASGIApp

from labinstruct.errors import InputError, require_within

SHUTDOWN_SECONDS = 5


def open_port(host: str, port: int) -> socket.socket:
    require_within("--port", port, 0, 65535)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listening = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"--port is {port}, which cannot be opened: {error.strerror}. Choose another port."
        ) from None
    # Otherwise a reply's body waits until the client has acknowledged its headers.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listening


def run_app(app: ASGIApp, port: socket.socket, headers: Mapping[str, str] | None = None) -> None:
    """Answer requests until Ctrl-C or SIGTERM."""
    config = uvicorn.Config(
        app,
        headers=list((headers or {}).items()),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,  # it would print the secret in a URL
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    uvicorn.Server(config).run([port])
