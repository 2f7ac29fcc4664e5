"""The routes of the review page."""

from http import HTTPStatus
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from labinstruct.errors import InputError
from labinstruct.local_server import Page, json_response, refusal
from labinstruct.schema import validate
from labinstruct.tools.author.draft import CLIP, FIRST_FRAME
from labinstruct.tools.author.review import EditedTask, ReviewSession
from labinstruct.tools.author.writer import DraftFailed

MEDIA = {"picture": (FIRST_FRAME, "image/jpeg"), "clip": (CLIP, "video/mp4")}
MAX_CHANGE_BYTES = 2**20


def review_page(session: ReviewSession) -> Page:
    def task(request: Request) -> Response:
        return json_response(session.task(request.path_params["id"]))

    async def save(request: Request) -> Response:
        change = validate(EditedTask, await request.json(), "The task")
        saved = await run_in_threadpool(session.save, request.path_params["id"], change)
        return json_response(saved)

    def media(request: Request) -> Response:
        name, kind = MEDIA[request.path_params["media"]]
        file = session.drafts[request.path_params["id"]].folder / name
        return FileResponse(file, media_type=kind, stat_result=file.stat())

    invalid = refusal(HTTPStatus.BAD_REQUEST, "This change is not valid.")
    return Page(
        command="author --review",
        html=Path(__file__).with_name("static") / "review.html",
        routes=[
            Route("/tasks", lambda _: json_response(session.overview())),
            Route("/tasks/{id}", task),
            Route("/tasks/{id}", save, methods=["POST"]),
            Route("/tasks/{id}/{media}", media),
        ],
        errors={
            DraftFailed: refusal(HTTPStatus.CONFLICT),
            InputError: refusal(HTTPStatus.CONFLICT),
            ValueError: invalid,
            RecursionError: invalid,
            OSError: refusal(HTTPStatus.INTERNAL_SERVER_ERROR),
        },
        max_body_bytes=MAX_CHANGE_BYTES,
    )
