"""Serve the reward over HTTP. A request's body stays with its client until there is room for it."""

import asyncio
import json
import logging
import re
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from labinstruct.errors import InputError, RunStopped
from labinstruct.listening import run_app
from labinstruct.llm.credentials import ApiKey
from labinstruct.other_trainers.http_formats import HEALTH, Formats

logger = logging.getLogger(__name__)

TOKEN = "LABINSTRUCT_TOKEN"
MAX_BODY_BYTES = 2**31  # a group of Level 2 videos at 480p can take over 1 GB as PNG frames
MAX_BYTES_AT_WORK = 2**32
MAX_WAITING = 512
UPLOAD_SECONDS = 300


def token_for(host: str) -> str:
    token, is_loopback = ApiKey(TOKEN).secret, re.fullmatch(r"localhost|::1|127(\.\d+){3}", host)
    if (token or not is_loopback) and not re.fullmatch(r"[\w-]{16,}", token):
        raise InputError(
            f"Set the variable {TOKEN} to a token of 16 or more letters and digits, such as the "
            "output of `openssl rand -hex 16`. Only a server on loopback can go without one."
        )
    return token


class Queue:
    """Lets requests work in order of arrival: at most `places`, and fewer if they are large."""

    def __init__(self, places: int) -> None:
        self.waiting = 0
        self._least, self._free = MAX_BYTES_AT_WORK // places, MAX_BYTES_AT_WORK
        self._first_in_line, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def place(self, size: int) -> AsyncIterator[None]:
        size = max(size, self._least)
        self.waiting += 1
        async with self._first_in_line:
            while self._free < size:
                self._freed.clear()
                await self._freed.wait()
            self._free -= size
        self.waiting -= 1
        try:
            yield
        finally:
            self._free += size
            self._freed.set()


def serve(formats: Formats, port: socket.socket, token: str) -> None:
    """Answer requests until Ctrl-C or SIGTERM."""
    # Twice the judge's concurrency, so that the next videos are decoded while it works.
    places = 2 * formats.rewarder.settings.concurrency
    queue, workers = Queue(places), ThreadPoolExecutor(places)

    async def answer(respond: Callable[[Any], dict[str, Any]], request: Request) -> Response:
        if (size := int(request.headers.get("Content-Length", MAX_BODY_BYTES))) > MAX_BODY_BYTES:
            return _error(413, f"The limit is {MAX_BODY_BYTES >> 20} MB. Send smaller batches.")
        if queue.waiting >= MAX_WAITING:
            return _error(503, f"{MAX_WAITING} requests are waiting, which is the limit.")
        async with queue.place(size):
            try:
                body = bytearray()
                async with asyncio.timeout(UPLOAD_SECONDS):
                    async for chunk in request.stream():
                        body += chunk
                reply = await asyncio.wrap_future(workers.submit(lambda: respond(_parsed(body))))
            except (ClientDisconnect, TimeoutError):
                return _error(408, "The client gave up. Raise its time-out, or send fewer videos.")
            except InputError as error:
                return _error(400, str(error))
        return _json(reply, 500 if "error" in reply else 200)

    app = Starlette(
        routes=[
            Route("/health", lambda _: _json(HEALTH, 200)),
            Route("/score", partial(answer, formats.unirl), methods=["POST"]),
            Route("/compute", partial(answer, formats.flow_factory), methods=["POST"]),
        ],
        max_body_size=MAX_BODY_BYTES,
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers, (start, _, rest) = Request(scope).headers, scope["path"][1:].partition("/")
        if is_in_path := bool(token) and _equals(start, token):
            scope = {**scope, "path": f"/{rest}"}
        is_known = (
            not token or is_in_path or _equals(headers.get("Authorization"), f"Bearer {token}")
        )
        # Any web page can make a browser post to loopback, and only a browser sends an Origin.
        is_allowed = is_known and "Origin" not in headers
        respond = (
            app if is_allowed else _json({"error": f"Add the value of {TOKEN} to the URL."}, 403)
        )
        await respond(scope, receive, send)

    try:
        run_app(guarded, port)
    finally:
        with formats.rewarder.evaluator() as evaluator:  # answers in flight are still saved
            evaluator.meter.stop(RunStopped("The server is stopping."))
            workers.shutdown(cancel_futures=True)


def _parsed(body: bytearray) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not valid JSON ({error}).") from None
    finally:
        body.clear()  # it would stay in memory while the judge works


def _equals(given: str | None, secret: str) -> bool:
    return secrets.compare_digest((given or "").encode(errors="replace"), secret.encode())


def _error(status: int, reason: str) -> Response:
    logger.warning(f"A request was refused: {reason}")
    return _json({"error": reason}, status)


def _json(document: Any, status: int) -> Response:
    return Response(json.dumps(document), status, media_type="application/json")
